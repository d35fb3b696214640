# What data=FILE stands for.
path: ???
