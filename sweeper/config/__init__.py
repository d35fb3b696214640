"""The schema that Hydra composes: a workload, a setup, and the settings of the sweep around them."""
