# sdpa; flash for packed batches on a GPU; eager for a model that sdpa cannot compute.
backend: null
