strategy: ddp
processes: 2
