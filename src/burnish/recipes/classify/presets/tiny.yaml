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
tuning:
  token_share: 0.5
train:
  epochs: 5
  batch_size: 16
  lr: 1.0e-3
  precision: fp32
  log_every: 1
