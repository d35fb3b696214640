"""The processes that the driver starts: one prepares the workloads, and the others each run one job."""
