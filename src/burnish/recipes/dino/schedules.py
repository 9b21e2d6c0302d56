"""Everything besides the learning rate that changes over a run, as functions of the step."""

import math
from dataclasses import dataclass

from burnish.recipes.dino.settings import DinoTrainSettings, MethodSettings


@dataclass(frozen=True)
class Schedules:
    settings: MethodSettings
    train: DinoTrainSettings
    steps: int

    def momentum(self, step: int) -> float:
        assert self.settings.teacher.momentum is not None
        return _cosine(*self.settings.teacher.momentum, step / self.steps)

    def temperature(self, step: int) -> float:
        teacher = self.settings.teacher
        return _linear(*teacher.temperature, step, teacher.temperature_warmup_share * self.steps)

    def decay_scale(self, step: int) -> float:
        train = self.train
        if train.final_weight_decay is None or not train.weight_decay:
            return 1.0
        return _cosine(1.0, train.final_weight_decay / train.weight_decay, step / self.steps)

    def prototype_lr_scale(self, step: int) -> float:
        train = self.train
        return 0.0 if step < train.freeze_prototypes_share * self.steps else train.head_lr_scale

    @property
    def gram_start(self) -> int:
        return round(self.settings.gram.start_share * self.steps)

    def gram_weight(self, step: int) -> float:
        return self._with_gram(0.0, self.settings.gram.weight, step)

    def local_weight(self, step: int) -> float:
        return self._with_gram(1.0, self.settings.gram.local_weight, step)

    def refreshes_gram_teacher(self, step: int) -> bool:
        """Whether the Gram teacher becomes a copy of the teacher just before `step`."""
        gram, since = self.settings.gram, step - self.gram_start
        if since == 0:
            return gram.teacher is None
        every = gram.refresh_every
        return every is not None and since % every == 0 and 0 < since <= every * gram.refreshes

    def _with_gram(self, before: float, after: float, step: int) -> float:
        gram = self.settings.gram
        if not gram.weight or step < self.gram_start:
            return before
        return _linear(before, after, step - self.gram_start, gram.ramp_steps)


def peak_lr(train: DinoTrainSettings, batch_size: int) -> float:
    factors = {"none": 1.0, "sqrt": 4 * math.sqrt(batch_size / 1024), "linear": batch_size / 256}
    return train.lr * factors[train.lr_scaling]


def _cosine(start: float, end: float, share: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(share, 1))) / 2


def _linear(start: float, end: float, step: float, steps: float) -> float:
    return end if step >= steps else start + (end - start) * step / steps
