mode: autotune
