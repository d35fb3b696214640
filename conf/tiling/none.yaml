tokens: null
