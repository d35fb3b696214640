tokens: 49152
