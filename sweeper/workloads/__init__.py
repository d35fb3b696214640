"""The model that a workload trains, with the same starting values in every cell."""
