# A head on a frozen DINOv2-small. Nearly all the time goes to embedding each view once.
model: facebook/dinov2-small
train:
  batch_size: 256
  lr: 1.0e-3
  weight_decay: 0.05
  workers: 0
