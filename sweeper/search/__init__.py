"""Choosing a setup inside a real run: where to start, what to try next, and which is faster on fresh steps."""
