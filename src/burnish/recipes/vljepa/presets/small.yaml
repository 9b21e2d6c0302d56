# DINOv2-small and MiniLM, joined in closed form: fast, but it knows only what your captions teach it
x_encoder:
  name: facebook/dinov2-small
y_encoder:
  name: sentence-transformers/all-MiniLM-L6-v2
tuning:
  lr: 2e-4
  blends: [0.7]
  correct_hubs: true
train:
  batch_size: 128
  lr: 1e-3
  weight_decay: 0.05
