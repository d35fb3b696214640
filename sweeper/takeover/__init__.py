"""The code that runs inside a user's command, once the hook has reached its trainer: the real run, or a cell."""
