mode: model
