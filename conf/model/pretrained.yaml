# What model=ORG/NAME and model=FOLDER stand for.
path: ???
