"""A worker's process, its ranks and nodes, and the machine and sources that it runs with."""
