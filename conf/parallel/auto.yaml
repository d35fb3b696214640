# The first of ddp, zero and fsdp with which the model's state should fit.
strategy: null
processes: 2
