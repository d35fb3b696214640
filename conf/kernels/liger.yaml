liger: [rms_norm, swiglu]
