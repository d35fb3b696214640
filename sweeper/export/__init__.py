"""The winner in other trainers' words."""
