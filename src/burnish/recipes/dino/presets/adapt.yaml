# Continue a pretrained backbone on your own images, at a laptop's batch size.
model: facebook/dinov2-small
