# DINOv2-small and MiniLM, frozen, joined in closed form and then corrected: minutes on a laptop
x_encoder:
  name: facebook/dinov2-small
y_encoder:
  name: sentence-transformers/all-MiniLM-L6-v2
train:
  batch_size: 256
  lr: 1e-3
  weight_decay: 0.05
