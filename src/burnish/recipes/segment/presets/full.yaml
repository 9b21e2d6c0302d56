# The decoder, and then all of DINOv2-small, on zoomed, mirrored and recoloured windows. For a GPU.
model: facebook/dinov2-small
tune:
  blocks: all
  share: 0.75
train:
  batch_size: 8
  lr: 2.0e-3
  weight_decay: 0.05
  schedule: linear
  warmup_share: 0.03
