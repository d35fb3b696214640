"""The workers. Each is a fresh process that runs one job, and knows nothing of grids or schedulers."""
