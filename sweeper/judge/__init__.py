"""Turn results into verdicts and a winner. Pure functions: no files, and no torch."""
