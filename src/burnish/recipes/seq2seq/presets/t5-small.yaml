# Fine-tune T5-small, or with --model any other encoder-decoder
model: google-t5/t5-small
train:
  batch_size: 8
  lr: 2.0e-4  # for T5's query projections; train.scale_lr gives its larger weights up to 16 times this
  schedule: linear
  warmup_share: 0.05
  weight_decay: 0.0
