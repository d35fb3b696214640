"""The workers. Each is a fresh process that knows one job, and nothing of grids or schedulers."""
