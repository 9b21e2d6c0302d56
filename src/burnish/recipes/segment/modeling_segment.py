"""The segmenter as a transformers model. This file ships in releases."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import SemanticSegmenterOutput

from burnish.models.vit.architecture import Architecture
from burnish.models.vit.network import VisionTransformer
from burnish.recipes.segment.segmenter import Decoder, Segmenter


class BurnishSegmentConfig(PretrainedConfig):
    model_type = "burnish_segment"

    def __init__(
        self,
        vit: dict[str, Any] | None = None,
        depths: Sequence[int] = (),
        window_patches: Sequence[int] = (),
        decoder_width: int = 256,
        legend: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """`vit` holds the fields of `Architecture`, and `legend` what stood for each class in the training masks."""
        self.vit, self.depths, self.window_patches = vit or {}, list(depths), list(window_patches)
        self.decoder_width, self.legend = decoder_width, legend or {}
        super().__init__(**options)


class BurnishForSemanticSegmentation(PreTrainedModel):
    config_class = BurnishSegmentConfig
    main_input_name = "pixel_values"

    def __init__(self, config: BurnishSegmentConfig) -> None:
        super().__init__(config)
        backbone = VisionTransformer(Architecture(**config.vit))
        decoder = Decoder(len(config.depths) * config.vit["embed_dim"], config.decoder_width, config.num_labels)
        self.segmenter = Segmenter(backbone, decoder, config.depths, config.window_patches)
        self.post_init()

    def forward(self, pixel_values: Tensor, **unused: Any) -> SemanticSegmenterOutput:
        """Logits with eight positions along each patch's side. A large image goes through overlapping windows."""
        logits = [self.segmenter(pixels.to(self.dtype)) for pixels in pixel_values]
        return SemanticSegmenterOutput(logits=torch.stack(logits) if len(logits) > 1 else logits[0][None])
