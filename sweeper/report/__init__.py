"""Reading an output folder, and showing what it holds."""
