tokens: 8192
