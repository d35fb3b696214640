kind: stock
