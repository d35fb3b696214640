"""From files to examples. Nothing here imports torch."""
