"""One module per option group. The driver imports them too, so torch is imported only inside `install` and its kin."""
