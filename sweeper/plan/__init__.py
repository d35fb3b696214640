"""From overrides to cells, and from results to the next cells."""
