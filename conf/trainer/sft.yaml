kind: sft
