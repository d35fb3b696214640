"""What is trained: the built-in causal LM or a user's task, with the same starting values in every cell."""
