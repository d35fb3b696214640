tokens: 4096
