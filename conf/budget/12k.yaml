tokens: 12288
