kind: fp4
