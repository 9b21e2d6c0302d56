# SigLIP 2, which starts as the zero-shot model and learns a correction: the best quality
x_encoder:
  name: google/siglip2-base-patch16-224
y_encoder:
  name: google/siglip2-base-patch16-224
train:
  batch_size: 256
  lr: 3e-4
  weight_decay: 0.05
