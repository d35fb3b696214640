"""Find the fastest training setup that still computes the same training step."""

__version__ = "0.1.0"
