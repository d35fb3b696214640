"""A setup on a copy of the user's module tree that shares its weights, and the check that it computes the same."""
