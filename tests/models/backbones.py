"""Tiny backbones of many kinds, saved as their libraries save them."""

import torch
import transformers

from tests.models.vit.small import perturbed

_VIT = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 8, "image_size": 32}
STOCK = {
    "dinov2": _VIT,
    "dinov2_with_registers": _VIT | {"num_register_tokens": 2},
    "dinov3_vit": _VIT | {"num_register_tokens": 2, "intermediate_size": 64},
    "vit": _VIT | {"intermediate_size": 64},
    "vit_mae": _VIT | {"intermediate_size": 64},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16, 24], "depths": [1, 1, 2], "layer_type": "basic"},
    "swin": {"image_size": 32, "embed_dim": 8, "depths": [1, 2], "num_heads": [1, 2], "window_size": 4},
}
TIMM = {"timm resnet": "test_resnet", "timm vit": "test_vit"}


def save_backbone(kind, folder, seed=0):
    """Returns the model that was saved."""
    torch.manual_seed(seed)
    if kind in TIMM:
        import timm

        model = timm.create_model(TIMM[kind], num_classes=0).eval()
        timm.models._hub.save_for_hf(model, folder, safe_serialization=True)
        return model
    model = perturbed(transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **STOCK[kind])), seed)
    for name, buffer in model.named_buffers():
        if "running_" in name:
            buffer.uniform_(-0.2, 0.2).add_("var" in name)
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return model
