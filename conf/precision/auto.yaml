# bf16 on a GPU, fp16 on one before Ampere, fp32 on a CPU. Under `tune`, the script's own.
dtype: null
