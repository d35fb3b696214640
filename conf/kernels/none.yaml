liger: []
