kind: full
