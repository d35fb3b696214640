kind: paged_adamw_8bit
