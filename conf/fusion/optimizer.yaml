optimizer: true
