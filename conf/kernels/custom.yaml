# kernels.patch=package.module.function names a function that changes the model in place.
patch: null
