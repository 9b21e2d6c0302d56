# No pretrained weights: about 370 million parameters, for a 24 GB GPU and a great deal of data
x_encoder:
  width: 1024
  layers: 18
  heads: 16
  image_size: 224
  patch_size: 16
  grid: 7
  lr_multiplier: 1
y_encoder:
  width: 768
  layers: 8
  heads: 12
  max_tokens: 64
  lr_multiplier: 0.3
predictor:
  width: 768
  layers: 9
  heads: 12
decoder:
  enabled: true
  width: 768
  layers: 4
  heads: 12
  lr: 3e-4
train:
  epochs: 20
  batch_size: 8
  lr: 1e-4
  weight_decay: 0.01
  clip: 1
checkpoint:
  every_epochs: 5
  every_minutes: 60
