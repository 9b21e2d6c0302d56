"""How long the work will take, from a short timing of each part, and what fits a budget."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from burnish.inference.vljepa_encoding import Encoding
from burnish.recipes.vljepa.pairs import Pairs

_FORWARD_AND_BACKWARD = 3.3
_SECONDS_FOR_A_STEP_OF_ANY_SIZE = 0.02
_SECONDS_TO_START_AND_VERIFY = 20
_BYTES_RELEASED_EACH_SECOND = 40e6


@dataclass
class Costs:
    """In seconds."""

    image: float
    text: float
    sample: float
    """One training row, forward and backward."""
    fixed: float

    @classmethod
    def measure(cls, encoding: Encoding, pairs: Pairs, *, y_trains: bool) -> "Costs":
        model, config = encoding.model, encoding.model.config
        rows = 32 if encoding.machine.device.type == "cpu" else 256
        paths, ids = pairs.paths[: encoding.images_at_once], pairs.text_ids[: rows // 2]
        tokens = torch.ones(rows, 1 + config.grid**2, config.image_width)
        image = _seconds(lambda: [batch.cpu() for batch in encoding.visual_batches(paths, lenient=True)]) / len(paths)
        text = _seconds(lambda: encoding.text_vectors(ids).cpu()) / len(ids)
        prediction = _seconds(lambda: encoding.predictions(iter([tokens]))) / rows
        release = 4 * model.num_parameters() / _BYTES_RELEASED_EACH_SECOND
        sample = _FORWARD_AND_BACKWARD * (prediction + text * y_trains)
        return cls(image, text, sample, _SECONDS_TO_START_AND_VERIFY + release + 12 * image)

    def step(self, batch_size: int) -> float:
        return _SECONDS_FOR_A_STEP_OF_ANY_SIZE + batch_size * self.sample


def _seconds(work: Callable[[], object]) -> float:
    """The better of two tries, since the first also pays for setting up."""
    times = []
    for _ in range(2):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)
