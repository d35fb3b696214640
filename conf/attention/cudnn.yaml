backend: cudnn
