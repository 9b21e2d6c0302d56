"""What the loop trains: the predictor, the target head, and the Y-encoder unless it is frozen."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from burnish.config.vljepa import VLJepaSettings
from burnish.engine.task import Loss, ParamGroup, Probe, Task, split_by_decay
from burnish.hardware import Machine, gather_rows
from burnish.losses.info_nce import info_nce, same_key
from burnish.models.vljepa.modeling_vljepa import VLJepaModel, text_vectors

_LARGEST_LOG_SCALE = math.log(200)


class AlignTask(Task):
    """InfoNCE over the whole global batch, however it is split.

    A split batch is first embedded without gradients, to find the loss's gradient at each embedding. Each micro-batch
    is then embedded again, and carries its own part of that gradient back to the weights.
    """

    def __init__(self, model: VLJepaModel, settings: VLJepaSettings, machine: Machine) -> None:
        super().__init__()
        self.config, self.machine = model.config, machine
        self.y_multiplier = settings.y_encoder.lr_multiplier
        # A frozen encoder is left out, so that checkpoints hold only what changes.
        self.y_encoder = model.y_encoder if self.y_multiplier else None
        self.predictor, self.target_head, self.logit_scale = model.predictor, model.target_head, model.logit_scale
        for start in (self.predictor.start, self.target_head.start):
            start.requires_grad_(False)
        self._parts: dict[int, tuple[Tensor, ...]] = {}

    def train(self, mode: bool = True) -> "AlignTask":
        super().train(mode)
        if self.y_encoder is not None:
            self.y_encoder.eval()  # its dropout would cost a CPU a quarter of the step, and only blur the targets
        return self

    def count(self, batch: dict[str, Any]) -> int:
        return len(batch["keys"])

    def embed(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        texts = batch["texts"]
        if self.y_encoder is not None:
            groups = [
                text_vectors(self.y_encoder, self.config, group["input_ids"], group.get("attention_mask"))
                for group in texts["groups"]
            ]
            texts = torch.cat(groups).index_select(0, texts["places"])
        return self.predictor(batch["images"]).float(), self.target_head(texts).float()

    def prepare(self, micro_batches: Sequence[dict[str, Any]], step: int) -> None:
        self._parts = {}
        if len(micro_batches) == 1 and self.machine.world_size == 1:
            return
        device = self.machine.device
        # The second pass must draw the same dropout as this one.
        with torch.no_grad(), torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            embedded = [(*self.embed(batch), batch["keys"]) for batch in micro_batches]
        predictions, targets, keys = (gather_rows(torch.cat(column)) for column in zip(*embedded))
        with torch.enable_grad():
            leaves = [tensor.detach().requires_grad_() for tensor in (predictions, targets, self.logit_scale)]
            losses = self._losses(*leaves, keys)
            at_predictions, at_targets, at_scale = torch.autograd.grad(losses.sum(), leaves)
        for batch in micro_batches:
            own = slice(batch["start"], batch["start"] + self.count(batch))
            share = self.count(batch) / len(keys)
            self._parts[batch["start"]] = (
                losses[own].sum().detach(),
                at_predictions[own],
                at_targets[own],
                share * at_scale,
            )

    def forward(self, batch: dict[str, Any], step: int) -> Loss:
        live = (*self.embed(batch), self.logit_scale)
        figures = {"temperature": (-self.logit_scale[0].detach()).exp()}
        if not self._parts:
            return Loss(self._losses(*live, batch["keys"]).sum(), figures)
        value, *gradients = self._parts[batch["start"]]
        carrier = torch.stack([(tensor * gradient).sum() for tensor, gradient in zip(live, gradients)]).sum()
        return Loss(carrier - carrier.detach() + value, figures)

    @staticmethod
    def _losses(predictions: Tensor, targets: Tensor, log_scale: Tensor, keys: Tensor) -> Tensor:
        return info_nce(predictions, targets, log_scale.clamp(max=_LARGEST_LOG_SCALE).exp(), same_key(*keys.T))

    def param_groups(self) -> list[ParamGroup]:
        groups = split_by_decay(
            "predictor", [*self.predictor.parameters(), *self.target_head.parameters(), self.logit_scale]
        )
        if self.y_encoder is not None:
            groups += split_by_decay("y_encoder", self.y_encoder.parameters(), self.y_multiplier)
        return groups

    def blocks(self) -> list[nn.Module]:
        return list(self.predictor.blocks)

    def probe(self, batch: dict[str, Any]) -> Probe:
        predictions, targets = (nn.functional.normalize(side, dim=1) for side in self.embed(batch))
        return Probe(embeddings=predictions, prediction=predictions[0], target=targets[0])
