# Scaled to the model and the device.
tokens: null
