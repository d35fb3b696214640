strategy: zero
processes: 2
