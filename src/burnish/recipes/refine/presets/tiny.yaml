# Random weights and no download: a check of the whole pipeline in seconds.
vit:
  embed_dim: 32
  depth: 2
  num_heads: 2
  patch_size: 8
  n_storage_tokens: 2
  pos_embed_grid: 4
  pos_embed_antialias: true
  layerscale: 0.5
images:
  size: 32
head:
  atoms: 4
  rank: 2
  hidden: 16
train:
  epochs: 10
  batch_size: 16
  lr: 1.0e-2
  precision: fp32
  workers: 0
  log_every: 1
