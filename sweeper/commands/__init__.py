"""The commands of the command line. Each returns the exit status."""
