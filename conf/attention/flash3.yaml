# Needs the package flash-attn-3.
backend: flash3
