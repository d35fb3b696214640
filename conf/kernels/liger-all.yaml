liger: [rms_norm, swiglu, rope, cross_entropy]
