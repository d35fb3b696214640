dtype: bf16
