"""The winner in the user's own training: a plain loop, transformers' Trainer, and exports to other trainers."""
