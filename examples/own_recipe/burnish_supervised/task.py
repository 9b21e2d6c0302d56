"""What the loop trains, and what it trains on."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from burnish.data.order import EpochOrder, OrderedBatches, generator
from burnish.data.preprocessing import Preprocessing
from burnish.engine.task import Loss, ParamGroup, Probe, Task, split_by_decay
from burnish.models.vit.network import VisionTransformer

Batch = dict[str, Tensor]


@dataclass
class LabelledBatches(OrderedBatches):
    """A batch depends on the step alone, its random flips included. That is what makes resuming exact."""

    files: list[str]
    labels: Tensor
    preprocessing: Preprocessing
    order: EpochOrder

    def load(self, step: int, start: int, stop: int) -> Batch:
        rows, images = self.order.indices(step)[start:stop].tolist(), []
        for row in rows:
            image = self.preprocessing.load(self.files[row], lenient=True)
            flips = generator(self.order.seed, "flip", self.order.epoch(step), row).random() < 0.5
            images.append(image.flip(-1) if flips else image)
        return {"pixels": self.preprocessing.normalised(torch.stack(images)), "labels": self.labels[rows]}


class Classification(Task):
    def __init__(self, network: VisionTransformer, classes: int, smoothing: float) -> None:
        super().__init__()
        self.network, self.smoothing = network, smoothing
        self.head = nn.Linear(network.architecture.embed_dim, classes)

    def count(self, batch: Batch) -> int:
        return len(batch["labels"])

    def forward(self, batch: Batch, step: int) -> Loss:
        logits, labels = self.head(self.network(batch["pixels"], class_only=True).cls).float(), batch["labels"]
        total = nn.functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=self.smoothing)
        return Loss(total, {"accuracy": (logits.argmax(1) == labels).float().mean()})

    def param_groups(self) -> list[ParamGroup]:
        backbone = split_by_decay("backbone", self.network.parameters())
        return backbone + split_by_decay("head", self.head.parameters(), lr_scale=10)

    def probe(self, batch: Batch) -> Probe:
        return Probe(embeddings=self.network(batch["pixels"], class_only=True).cls)
