# Fine-tune DINOv2-small.
model: facebook/dinov2-small
train: {epochs: 3, lr: 1.0e-5}
