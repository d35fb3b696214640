kind: adamw_8bit
