loss: true
