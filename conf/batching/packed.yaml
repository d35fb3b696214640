layout: packed
