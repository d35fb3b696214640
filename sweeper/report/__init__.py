"""Read an output folder, and present its results."""
