"""A vision transformer with its preprocessing: from image files to tokens, and to class tokens that are kept."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property

import torch
from PIL import ImageOps
from torch import Tensor

from burnish.console import progress
from burnish.data import alteration
from burnish.data.cache import FeatureCache, weights_digest
from burnish.data.preprocessing import ImageLike, Preprocessing, pixel_batches
from burnish.files import sha256
from burnish.hardware import Machine
from burnish.hardware.collectives import rows_by_all
from burnish.hardware.frozen import FrozenPass
from burnish.models.vit.network import Tokens, VisionTransformer
from burnish.readers import open_image, open_image_or_blank

_CPU_BATCH_TOKENS, _ACCELERATOR_BATCH_TOKENS = 2048, 32768
_MOST_IMAGES = 256


@dataclass(frozen=True)
class Picture:
    """An image file, or a fixed variant of it, named by its content."""

    path: str
    digest: str
    copy: int | None = None
    """Which of its altered copies this is."""
    upside_down: bool = False

    @classmethod
    def of(cls, path: str) -> "Picture":
        return cls(path, sha256(path)[:32])  # as the data check names files, so that both share the cache

    @property
    def key(self) -> str:
        altered = "" if self.copy is None else f" copy {self.copy} of alteration {alteration.VERSION}"
        return self.digest + altered + " upside down" * self.upside_down

    def image(self, lenient: bool) -> ImageLike:
        if self.copy is None and not self.upside_down:
            return self.path
        image = (open_image_or_blank if lenient else open_image)(self.path, alteration.SIDE)
        if self.copy is not None:
            image = alteration.altered_copy(image, self.digest, self.copy)
        return ImageOps.flip(ImageOps.contain(image, (alteration.SIDE,) * 2)) if self.upside_down else image


@dataclass
class Encoder:
    """The network's weights must not change while this is in use."""

    network: VisionTransformer
    preprocessing: Preprocessing
    machine: Machine
    name: str | None = None
    """With a name, class tokens go to the feature cache and serve later runs.

    Without one, as for weights in training, they are kept in memory, and a file gone bad counts as a grey image.
    """
    _kept: dict[str, Tensor] = field(default_factory=dict)

    def tokens(self, images: Sequence[ImageLike], *, class_only: bool = False) -> Iterator[Tokens]:
        """Batches of tokens, in order, on the device."""
        frozen = FrozenPass(self.machine)
        for pixels in pixel_batches(images, self.preprocessing, self._batch_size, lenient=self.name is None):
            with frozen():
                normalised = self.preprocessing.normalised(pixels.to(self.machine.device))
                tokens = self.network(normalised, class_only=class_only)
            yield tokens

    def class_tokens(self, pictures: Sequence[Picture], description: str = "Embedding") -> Tensor:
        """(pictures, width) on the CPU. Each is computed once, and rounded to 16 bits wherever it is kept."""
        keys = [picture.key for picture in pictures]

        def compute(positions: list[int]) -> Iterator[Tensor]:
            at_a_time = _MOST_IMAGES // self._batch_size * self._batch_size  # so that resuming forms the same batches
            for start in range(0, len(positions), at_a_time):
                some = positions[start : start + at_a_time]
                images = [pictures[position].image(lenient=self.name is None) for position in some]
                yield from (tokens.cls for tokens in self.tokens(images, class_only=True))

        if self.name is not None:
            return self.cache().rows(keys, compute, description)[:]
        missing = {key: position for position, key in enumerate(keys) if key not in self._kept}

        def rounded(positions: Sequence[int]) -> Iterator[Tensor]:
            with progress(description, len(positions)) as advance:
                for batch in compute(list(positions)):
                    yield batch.half().nan_to_num()  # a ruined model is still measured, so that the run can say so
                    advance(len(batch))

        if missing:
            self._kept.update(zip(missing, rows_by_all(list(missing.values()), rounded)))
        return torch.stack([self._kept[key] for key in keys]).float()

    def uncached(self, pictures: Sequence[Picture]) -> set[str]:
        """The keys of those pictures whose class token would have to be computed."""
        keys = [picture.key for picture in pictures]
        return set(keys) - set(self._kept) if self.name is None else {keys[at] for at in self.cache().missing(keys)}

    def cache(self, part: str = "class token", rows: tuple[int, ...] = ()) -> FeatureCache:
        shape = (*rows, self.network.architecture.embed_dim)
        return FeatureCache(f"{self.name}: {part}", {**self._identity, "part": part}, shape)

    @property
    def _batch_size(self) -> int:
        (height, width), patch = self.preprocessing.size, self.network.architecture.patch_size
        budget = _CPU_BATCH_TOKENS if self.machine.device.type == "cpu" else _ACCELERATOR_BATCH_TOKENS
        return min(_MOST_IMAGES, max(1, budget * patch**2 // (height * width)))

    @cached_property
    def _identity(self) -> dict[str, object]:
        return {
            "weights": weights_digest(self.network),
            "architecture": asdict(self.network.architecture),
            "preprocessing": asdict(self.preprocessing),
            "precision": f"{self.machine.device.type} {self.machine.precision}",
        }
