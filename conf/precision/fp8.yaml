dtype: bf16
fp8: true
