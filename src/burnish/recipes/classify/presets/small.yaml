# DINOv2-small, with its last blocks tuned from cached activations. It suits a laptop.
model: facebook/dinov2-small
train:
  lr: 1.0e-4
  weight_decay: 0.05
  warmup_share: 0.1
