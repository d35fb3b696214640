tokens: 2048
