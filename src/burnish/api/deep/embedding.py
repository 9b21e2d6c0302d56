"""The images' vectors, from the model and the cache that training on this data would use."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median

import numpy as np
import torch
from torch import Tensor

from burnish.config.resolve import resolve
from burnish.config.vit import ViTSettings
from burnish.hardware import Machine
from burnish.inference.encoder import Encoder
from burnish.readers import CheckedData, open_image_or_blank
from burnish.readers.intensity import Intensity
from burnish.recipes.dino.planning import crop_sizes
from burnish.recipes.dino.settings import CropSettings
from burnish.recipes.dino.start import StartingModel
from burnish.recipes.vljepa.build import encoder_names
from burnish.recipes.vljepa.encoding import Encoding
from burnish.recipes.vljepa.settings import VLJepaSettings

_COLOUR_SIDE, _THREADS = 64, 8
_QUANTILES, _STRIDES = (0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98), (1, 3, 9)


def backbone_for(data: CheckedData, model: str | None, machine: Machine, intensity: Intensity) -> Encoder:
    start = StartingModel.read(model or str(resolve("dino").model), ViTSettings(), machine)
    start.preprocessing = replace(start.preprocessing, intensity=intensity)
    usual_side = int(median(map(min, data.sizes.values())))
    return start.encoder(crop_sizes(CropSettings(), None, start.architecture.patch_size, usual_side)[0])


def encoding_for(model: str | None, machine: Machine, intensity: Intensity) -> tuple[Encoding, str]:
    """For images with texts. Also returns what to call it."""
    settings = resolve("vljepa", overrides={"model": model})
    assert isinstance(settings, VLJepaSettings)
    encoding = Encoding.from_settings(settings.of_model, machine)
    encoding.show_images_by(intensity)
    return encoding, " and ".join(dict.fromkeys(encoder_names(settings.of_model)))


def colour_statistics(paths: Sequence[str], intensity: Intensity) -> Tensor:
    """For brightness and two colour differences: their quantiles, and how much they change over three distances."""

    def of(path: str) -> np.ndarray:
        picture = open_image_or_blank(path, _COLOUR_SIDE, intensity).resize((_COLOUR_SIDE, _COLOUR_SIDE))
        values = np.asarray(picture.convert("YCbCr"), np.float32)
        changes = [
            sum(np.abs(lines[stride:] - lines[:-stride]).mean(axis=(0, 1)) for lines in (values, values.swapaxes(0, 1)))
            for stride in _STRIDES
        ]
        return np.concatenate([np.quantile(values, _QUANTILES, axis=(0, 1)), np.log(0.3 + np.array(changes))]).ravel()

    with ThreadPoolExecutor(_THREADS) as pool:
        return torch.from_numpy(np.stack(list(pool.map(of, paths)))).float()
