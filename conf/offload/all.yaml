mode: all
