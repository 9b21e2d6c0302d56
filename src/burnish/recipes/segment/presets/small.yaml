# A light decoder on a frozen DINOv2-small, and then its last three blocks too, all from cached features.
model: facebook/dinov2-small
train:
  batch_size: 6
  lr: 2.0e-3
  weight_decay: 0.05
  schedule: linear
  warmup_share: 0.03
