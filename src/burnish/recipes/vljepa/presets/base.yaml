# SigLIP 2, which starts as the zero-shot model and tunes its last blocks: the best quality
x_encoder:
  name: google/siglip2-base-patch16-224
y_encoder:
  name: google/siglip2-base-patch16-224
tuning:
  blends: [0.4, 0.7]
  correct_hubs: true
train:
  batch_size: 64
  lr: 3e-4
  weight_decay: 0.05
