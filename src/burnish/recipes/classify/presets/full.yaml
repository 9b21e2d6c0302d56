# All of DINOv2-small, tuned on augmented images. It needs a GPU.
model: facebook/dinov2-small
tuning:
  blocks: all
  token_share: 1.0
  layer_decay: 0.8
augment:
  enabled: true
train:
  epochs: 20
  batch_size: 64
  lr: 5.0e-5
  weight_decay: 0.05
  warmup_share: 0.1
