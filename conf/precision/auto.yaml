# bf16 on a GPU, fp32 on a CPU. Under `tune`, the script's own.
dtype: null
