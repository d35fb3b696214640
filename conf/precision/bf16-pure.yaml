dtype: bf16
pure: true
