mode: optimizer
