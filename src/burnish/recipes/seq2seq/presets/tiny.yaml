# A small T5 with random weights, for trying the commands in seconds
train:
  epochs: 1
  batch_size: 8
  lr: 3.0e-3
  scale_lr: false
  schedule: linear
  precision: fp32
  dropout: 0.0
  log_every: 1
