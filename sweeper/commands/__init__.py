"""One module a command. Each returns the exit status."""
