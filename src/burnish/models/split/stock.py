"""Any transformers or timm model, split by hooks on its own forward pass, with no knowledge of its kind."""

import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from burnish.errors import InputError, import_extra
from burnish.files import read_json
from burnish.models.pretrained import load_strictly, local_folder
from burnish.models.split.base import SplitBackbone


class _ReachedTail(Exception):
    pass


class SplitStock(SplitBackbone):
    """The front is the model's pass, stopped at a block. The tail is its pass over one blank image, with that
    block's input exchanged for the activations. `split` checks that the two give what the whole model gives.
    """

    def __init__(self, model: Any, folder: Path) -> None:
        super().__init__(folder)
        self.model = model.requires_grad_(False)
        blocks = set(_blocks_in(model))
        self._block_names = [name for name, module in model.named_modules() if module in blocks]
        self.cut = 0

    @classmethod
    def load(cls, name: str | Path) -> "SplitStock":
        """As the class for image classification, where there is one, since that decides how tokens are pooled."""
        from transformers import AutoModel, AutoModelForImageClassification
        from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

        folder = local_folder(name)
        config = read_json(folder / "config.json")
        if "pretrained_cfg" in config:
            import_extra("timm", "timm", f"The timm model {name}")
            arguments = {key: value for key, value in (config.get("model_args") or {}).items() if key != "num_classes"}
            return cls(load_strictly(AutoModel, folder, model_args=arguments), folder)
        if config.get("model_type") not in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
            model = load_strictly(AutoModel, folder)
            if model.main_input_name != "pixel_values":
                raise InputError(f'{name} is a "{config.get("model_type")}" model. Name an image backbone.')
            if hasattr(model.config, "mask_ratio"):  # a masked autoencoder would hide most patches
                model.config.mask_ratio = 0.0
            return cls(model, folder)
        model = load_strictly(AutoModelForImageClassification, folder, may_lack="classifier")
        for key, layer in list(model.named_modules()):  # a distilled model has two heads, and averages them
            is_head = isinstance(layer, nn.Linear) and layer.out_features == model.config.num_labels
            if is_head and re.search("classifier|head", key.partition(".")[0]):
                model.set_submodule(key, nn.Identity())  # so that the logits are the vector that it read
        return cls(model, folder)

    @property
    def is_timm(self) -> bool:
        return self.model.config.model_type == "timm_wrapper"

    @property
    def is_classifier(self) -> bool:
        return "ForImageClassification" in type(self.model).__name__

    def all_blocks(self) -> list[nn.Module]:
        """A model in which none is found is one block."""
        return [self.model.get_submodule(name) for name in self._block_names] or [self.model]

    def description(self) -> dict[str, Any]:
        return read_json(Path(str(self.folder)) / "config.json")

    def split(self, tuned_blocks: int, size: tuple[int, int]) -> None:
        self.size = size
        pixels = torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0)).to(self.blank(0))
        try:
            whole = self._trace_blocks(pixels)
        except (RuntimeError, ValueError, AssertionError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{self.folder} cannot take images of {size[1]} x {size[0]} px ({reason}). Leave the size to the model."
            ) from error
        self.cut = max(0, len(self.all_blocks()) - tuned_blocks)
        with torch.no_grad():
            activations = self.front(pixels)
            if not self._gives(whole, activations):
                raise InputError(
                    f"{self.folder} cannot be split before its last {tuned_blocks} blocks, which take more than one "
                    f"tensor from the earlier ones. Tune none, or all {len(self.all_blocks())}."
                )
            self._find_droppable_tokens(activations, whole)
        super().split(tuned_blocks, size)

    def front(self, pixels: Tensor) -> Tensor:
        if self.cut == 0:
            return pixels
        if not self.tail_blocks():
            return self.pooled(pixels)

        def stop(block: nn.Module, inputs: tuple[Any, ...]) -> None:
            raise _ReachedTail(inputs[0])

        try:
            with self.tail_blocks()[0].register_forward_pre_hook(stop):
                self.pooled(pixels)
        except _ReachedTail as reached:
            return reached.args[0]
        raise AssertionError("the tail's first block did not run")

    def tail(self, activations: Tensor, kept: Tensor | None = None) -> Tensor:
        if self.cut == 0:
            return self.pooled(activations)
        if not self.tail_blocks():
            return activations
        tokens = activations if kept is None else self._with_patches(activations, kept)
        with self.tail_blocks()[0].register_forward_pre_hook(lambda _, inputs: (tokens, *inputs[1:]), prepend=True):
            return self.pooled(self.blank(1))

    def pooled(self, pixels: Tensor) -> Tensor:
        """The whole model's pass. Without a pooling of its own, it is the mean over positions."""
        output = self.model(pixel_values=pixels)
        for name in ("logits", "pooler_output"):
            if (vector := getattr(output, name, None)) is not None:
                return vector.flatten(1)
        hidden = output.last_hidden_state
        return hidden.mean(dim=1) if hidden.ndim == 3 else hidden.flatten(2).mean(dim=2)

    @torch.no_grad()
    def _trace_blocks(self, pixels: Tensor) -> Tensor:
        """Keep the blocks that run, in their order. Returns the model's output."""
        called: list[str] = []
        with ExitStack() as hooks:
            for name, block in zip(self._block_names, self.all_blocks()):
                hooks.enter_context(block.register_forward_pre_hook(lambda *_, name=name: called.append(name)))
            whole = self.eval().pooled(pixels)
        self._block_names = [name for name in called if called.count(name) == 1]
        return whole

    def _gives(self, whole: Tensor, activations: Tensor, kept: Tensor | None = None) -> bool:
        with suppress(RuntimeError, ValueError, AssertionError, TypeError, AttributeError, IndexError):
            found = self.tail(activations, kept)
            return found.shape == whole.shape and bool((found - whole).norm() <= 1e-4 * whole.norm())
        return False

    def _find_droppable_tokens(self, activations: Tensor, whole: Tensor) -> None:
        """Patches can be left out where the tail heeds neither their order nor their number."""
        self.droppable_tokens = 0
        if activations.ndim == 3 and self.size[0] == self.size[1]:
            patches = self.droppable_tokens = math.isqrt(activations.shape[1]) ** 2
            order = torch.randperm(patches, generator=torch.Generator().manual_seed(0)).to(whole.device).expand(2, -1)
            takes_fewer = False
            with suppress(RuntimeError, ValueError, AssertionError):
                takes_fewer = self.tail(activations, order[:, 1:]).shape == whole.shape
            self.droppable_tokens = patches if takes_fewer and self._gives(whole, activations, order) else 0


def _blocks_in(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of lists and sequences that are made of layers: a ViT's blocks, or a ResNet's stages."""
    for child in module.children():
        is_called = type(child).forward is not nn.Module.forward
        has_layers = any(list(layer.parameters()) for layer in child.children())
        if isinstance(module, nn.ModuleList | nn.Sequential) and is_called and has_layers:
            yield child
        else:
            yield from _blocks_in(child)
