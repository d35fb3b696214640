mode: activations
