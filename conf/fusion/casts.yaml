casts: true
