"""What the loop trains: the predictor, the target head, and whichever encoder is not frozen."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from burnish.engine.task import Loss, ParamGroup, Probe, Task, layers_of, split_by_decay
from burnish.hardware import Machine
from burnish.hardware.collectives import gather_rows
from burnish.losses import info_nce, same_key
from burnish.models.vljepa.modeling_vljepa import VLJepaModel, question_tokens, text_vectors, visual_tokens

_LARGEST_LOG_SCALE = math.log(200)


class AlignTask(Task):
    """InfoNCE over the whole global batch, however it is split.

    A split batch is first embedded without gradients, to find the loss's gradient at each embedding. Each micro-batch
    is then embedded again, and carries its own part of that gradient back to the weights.
    """

    def __init__(
        self, model: VLJepaModel, multipliers: dict[str, float], machine: Machine, *, trains_starts: bool
    ) -> None:
        """`multipliers` holds the learning rate's factor for "x_encoder" and for "y_encoder"."""
        super().__init__()
        self.config, self.multipliers, self.machine = model.config, multipliers, machine
        # A frozen encoder is left out, so that checkpoints hold only what changes.
        self.x_encoder = model.x_encoder if self.multipliers["x_encoder"] else None
        self.y_encoder = model.y_encoder if self.multipliers["y_encoder"] else None
        self.predictor, self.target_head, self.logit_scale = model.predictor, model.target_head, model.logit_scale
        for name, parameter in self.named_parameters():
            is_start = ".start." in name and "_encoder." not in name
            parameter.requires_grad_((trains_starts or not is_start) and not name.endswith(".mask_token"))
        self._parts: dict[int, tuple[Tensor, ...]] = {}

    def train(self, mode: bool = True) -> "AlignTask":
        super().train(mode)
        for encoder in (self.x_encoder, self.y_encoder):
            if encoder is not None:
                encoder.eval()  # dropout costs a CPU a quarter of the step, and batch norm would couple the samples
        return self

    def count(self, batch: dict[str, Any]) -> int:
        return len(batch["keys"])

    def embed(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        images, texts, questions = batch["images"], batch["texts"], batch.get("questions")
        if self.x_encoder is not None:
            images = visual_tokens(self.x_encoder, self.config, images)
        if self.y_encoder is not None:
            vectors = [text_vectors(self.y_encoder, self.config, *group) for group in texts["groups"]]
            texts = torch.cat(vectors).index_select(0, texts["places"])
        if self.y_encoder is not None and questions is not None:
            groups = [question_tokens(self.y_encoder, self.config, *group) for group in questions["groups"]]
            padded = [functional.pad(tokens, (0, 0, 0, groups[-1].shape[1] - tokens.shape[1])) for tokens in groups]
            questions = torch.cat(padded).index_select(0, questions["places"])
        if questions is not None:
            questions = questions * batch["asked"][:, None, None]
        return self.predictor(images, questions).float(), self.target_head(texts, batch["text_ids"]).float()

    def prepare(self, micro_batches: Sequence[dict[str, Any]], step: int) -> None:
        self._parts = {}
        if len(micro_batches) == 1 and self.machine.world_size == 1:
            return
        device = self.machine.device
        # The second pass must draw the same dropout as this one.
        with torch.no_grad(), torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            embedded = [(*self.embed(batch), batch["keys"], batch["repeats"]) for batch in micro_batches]
        predictions, targets, keys, repeats = (gather_rows(self.own_rows(column)) for column in zip(*embedded))
        with torch.enable_grad():
            leaves = [tensor.detach().requires_grad_() for tensor in (predictions, targets, self.logit_scale)]
            losses = self._losses(leaves, keys, repeats)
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
        metrics = {"temperature": (-self.logit_scale[0].detach()).exp()}
        if not self._parts:
            return Loss(self._losses(live, batch["keys"], batch["repeats"]).sum(), metrics)
        value, *gradients = self._parts[batch["start"]]
        carrier = torch.stack([(tensor * gradient).sum() for tensor, gradient in zip(live, gradients)]).sum()
        return Loss(carrier - carrier.detach() + value, metrics)

    @staticmethod
    def _losses(embedded: Sequence[Tensor], keys: Tensor, repeats: Tensor) -> Tensor:
        predictions, targets, log_scale = embedded
        return info_nce(predictions, targets, log_scale.clamp(max=_LARGEST_LOG_SCALE).exp(), same_key(*keys.T), repeats)

    def param_groups(self) -> list[ParamGroup]:
        heads = [*self.predictor.parameters(), *self.target_head.parameters(), self.logit_scale]
        groups = split_by_decay("predictor", heads)
        for name, multiplier in self.multipliers.items():
            if multiplier:
                groups += split_by_decay(name, self.get_submodule(name).parameters(), multiplier)
        return groups

    def blocks(self) -> list[nn.Module]:
        # The Y-encoder runs once for each group of texts, and ranks differ in those.
        layers = [] if self.x_encoder is None else layers_of(self.x_encoder)
        return [*layers, *self.predictor.blocks]

    def probe(self, batch: dict[str, Any]) -> Probe:
        predictions, targets = (functional.normalize(side, dim=1) for side in self.embed(batch))
        return Probe(embeddings=predictions, prediction=predictions[0], target=targets[0])
