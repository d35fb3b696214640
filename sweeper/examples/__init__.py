"""Worked examples of `sweeper.Task`. Each has an experiment of its name."""
