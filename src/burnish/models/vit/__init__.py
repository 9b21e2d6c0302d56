"""The vision transformer of DINOv2 and DINOv3: one class, its sizes, and other libraries' layouts of its weights.

`architecture`, `positions`, `block`, `network` and `portable` import only torch, transformers and each other, because a
release that no stock class can express carries them.
"""
