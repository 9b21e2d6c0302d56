# Random weights and no download: the whole pipeline in seconds, for trying things out
x_encoder:
  image_size: 32
  grid: 2
y_encoder:
  lr_multiplier: 0.1
  max_tokens: 32
  vocabulary_size: 512
tuning:
  blends: [0.5]
  correct_hubs: true
predictor:
  mlp_width: 64
  noise: 0
  width: 32
  layers: 1
  heads: 2
train:
  epochs: 2
  batch_size: 16
  lr: 3e-3
  precision: fp32
  log_every: 1
decoder:
  width: 32
  layers: 1
  heads: 2
  batch_size: 16
  lr: 1e-2
