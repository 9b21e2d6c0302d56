# DINOv3's settings for training from nothing, at the size that --vit.arch names. It needs GPUs and many images.
vit:
  drop_path_rate: 0.3
crops:
  global_size: 224
  local_size: 96
  local_count: 8
  token_share: 1
  local_area: [0.05, 0.32]
  upright: true
  jitter: [0.4, 0.4, 0.2, 0.1]
  greyscale_probability: 0.2
  blur_probability: [0.0, 0.9, 0.5]  # as the released models were trained
  solarise_probability: 0.2
dino:
  hidden: [2048, 2048]
  bottleneck: 256
  prototypes: 65536
  queue: 0
ibot:
  weight: 1.0
  hidden: [2048, 2048]
  bottleneck: 256
  prototypes: 65536
  queue: 0
  mask_ratio: [0.1, 0.5]
koleo:
  weight: 0.1
gram:
  weight: 0.0
  crops: all
teacher:
  momentum: [0.992, 1.0]
  temperature: [0.04, 0.07]
train:
  epochs: 200  # the paper's 125,000 steps on ImageNet-1k
  batch_size: 2048
  lr: 1.0e-3
  lr_scaling: sqrt
  final_lr_share: 1.8e-4
  warmup_share: 0.1
  weight_decay: 0.04
  final_weight_decay: 0.4
  layer_decay: 0.9
  patch_embed_lr_scale: 0.2
  head_lr_scale: 1.0
  freeze_prototypes_share: 0.01
