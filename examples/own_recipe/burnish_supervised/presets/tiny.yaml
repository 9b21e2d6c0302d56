# Random weights and no download.
vit: {embed_dim: 32, depth: 2, num_heads: 2, patch_size: 8, layerscale: 0.5}
classifier: {image_size: 32}
train: {epochs: 20, batch_size: 8, lr: 1.0e-3, precision: fp32, workers: 0, log_every: 1}
