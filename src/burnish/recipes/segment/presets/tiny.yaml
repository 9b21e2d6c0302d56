# Random weights and no download: a check of the whole pipeline in seconds.
vit:
  embed_dim: 32
  depth: 2
  num_heads: 2
  patch_size: 8
  n_storage_tokens: 2
  pos_embed_grid: 4
  layerscale: 0.5
images:
  scale: 1
  window: [64, 64]
decoder:
  width: 32
  dropout: 0
crops:
  patches: 4
train:
  epochs: 3
  batch_size: 8
  lr: 1.0e-2
  precision: fp32
  workers: 0
  log_every: 1
