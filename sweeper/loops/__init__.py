"""One package or module for each kind of training loop. Nothing else in a worker asks which kind it has."""
