# Random weights, every loss, and no download: a check of the whole pipeline in seconds.
vit:
  embed_dim: 32
  depth: 2
  num_heads: 2
  patch_size: 8
  n_storage_tokens: 2
  mask_k_bias: true
  layerscale: 0.5
crops:
  global_size: 32
  local_size: 16
  greyscale_probability: 0.1
  blur_probability: [0.0, 0.5, 0.2]
  solarise_probability: 0.1
dino:
  bottleneck: 16
  prototypes: 16
  queue: 32
ibot:
  hidden: [32]
  bottleneck: 16
  prototypes: 16
  queue: 64
  mask_ratio: [0.1, 0.5]
koleo:
  weight: 0.1
gram:
  weight: 1.0
  size: 48
  refresh_every: 4
train:
  epochs: 2
  batch_size: 8
  lr: 1.0e-3
  weight_decay: 0.04
  layer_decay: 0.9
  head_lr_scale: 1.0
  precision: fp32
  log_every: 1
