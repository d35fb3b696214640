"""A transformers `Trainer` under a setup, in the real run and in a cell alike."""
