"""The vision transformer as a transformers model, for options that none of the stock classes has."""

from typing import Any

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from .architecture import Architecture
from .network import VisionTransformer


class BurnishViTConfig(PretrainedConfig):
    model_type = "burnish_vit"

    def __init__(self, vit: dict[str, Any] | None = None, **options: Any) -> None:
        """`vit` holds the fields of `Architecture`."""
        self.vit = vit or {}
        super().__init__(**options)


class BurnishViTModel(PreTrainedModel):
    config_class = BurnishViTConfig
    main_input_name = "pixel_values"

    def __init__(self, config: BurnishViTConfig) -> None:
        super().__init__(config)
        self.backbone = VisionTransformer(Architecture(**config.vit))
        self.post_init()

    def forward(self, pixel_values: Tensor, bool_masked_pos: Tensor | None = None, **unused: Any) -> Any:
        """As the stock classes: the class token, the storage tokens and the patches; the first is the pooled output."""
        tokens = self.backbone(pixel_values.to(self.dtype), bool_masked_pos)
        everything = torch.cat([tokens.cls[:, None], tokens.storage, tokens.patches], dim=1)
        return BaseModelOutputWithPooling(last_hidden_state=everything, pooler_output=tokens.cls)
