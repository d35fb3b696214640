"""Measuring one setup on any `Loop`: its checked steps, its memory and its speed."""
