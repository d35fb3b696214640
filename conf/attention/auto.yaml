# sdpa, or eager for a model that sdpa cannot compute.
backend: null
