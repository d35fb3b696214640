"""A training loop that the script owns. It is watched from torch's hooks, and the optimizer's step is its edge."""
