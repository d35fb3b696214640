"""Copying a judged sweep to MLflow or Weights & Biases: one run for each cell, and one for the report."""
