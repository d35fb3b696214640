mode: partial
