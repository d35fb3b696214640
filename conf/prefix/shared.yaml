mode: shared
