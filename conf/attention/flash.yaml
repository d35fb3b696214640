backend: flash
