# The settings of the usual laptop script for Seq2SeqTrainer: five epochs, evaluated and saved at each.
#
#   burnish train data/tokenized/train --val data/tokenized/validation --out runs/t5 --config examples/t5_laptop.yaml
#
# The micro-batch changes memory and speed, not the update. Without that line the run is faster.
recipe: seq2seq
model: google-t5/t5-small
seed: 42
train:
  epochs: 5
  batch_size: 8
  micro_batch_size: 1
  lr: 3.0e-4
  scale_lr: false
  schedule: linear
  warmup_share: 0.0
  weight_decay: 0.0
  dropout: 0.1
  precision: fp32
  log_every: 50
eval:
  every_epochs: 1
checkpoint:
  every_epochs: 1
