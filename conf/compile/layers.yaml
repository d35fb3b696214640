mode: layers
