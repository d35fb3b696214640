# sdpa; flash for packed batches on a GPU that has it; eager for a model that sdpa cannot compute.
backend: null
