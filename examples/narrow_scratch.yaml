# The preset `scratch`, narrow enough for a laptop: burnish train DATA --preset scratch --config narrow_scratch.yaml
x_encoder: {width: 96, layers: 3, heads: 3, image_size: 48, patch_size: 8, grid: 3}
y_encoder: {width: 64, layers: 1, heads: 2}
predictor: {width: 64, layers: 1, heads: 2, mlp_width: 128}
decoder: {width: 64, layers: 1, heads: 2, lr: 3e-3}
train: {batch_size: 32, lr: 1e-3}
