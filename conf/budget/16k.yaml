tokens: 16384
