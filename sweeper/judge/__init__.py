"""From results to verdicts and a winner. Pure functions: no files, and no torch."""
