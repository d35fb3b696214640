"""The winner in the user's own training, through the same code that measured it."""
