"""Where a batch's tokens lie, whether it was made from examples or read from a trainer's padded batch."""
