# Needs the package flash-attn.
backend: flash2
