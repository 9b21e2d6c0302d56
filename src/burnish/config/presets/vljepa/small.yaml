# DINOv2-small and MiniLM, joined in closed form and then trained: minutes on a laptop
x_encoder:
  name: facebook/dinov2-small
y_encoder:
  name: sentence-transformers/all-MiniLM-L6-v2
  lr_multiplier: 0.1
train:
  batch_size: 128
  lr: 5e-4
  weight_decay: 0.05
