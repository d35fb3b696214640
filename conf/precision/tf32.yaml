dtype: fp32
tf32: true
