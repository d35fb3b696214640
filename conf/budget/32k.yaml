tokens: 32768
