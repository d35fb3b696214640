"""Reads data files and turns them into tokenised examples. Nothing here imports torch."""
