"""A user's command: starting it, and the code that runs inside it once the hook has reached its trainer."""
