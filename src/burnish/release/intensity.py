"""What a release of deep or many-banded images adds: a processor that applies training's range, and a probe of it."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from burnish.files import read_json, write_json
from burnish.readers.intensity import FULL, Intensity
from burnish.release.manifest import PROBE_FOLDER
from burnish.release.package import Card, Outputs, Package, Probes
from burnish.release.shipped_code import ship

_DEEP_PROBE = "deep.tif"
_PROBE_SIZE = (67, 53)
_PIPELINE = re.compile(r'(\w+) = pipeline\("[\w-]+", path')
_CONVERSION = re.compile(r"^photo = .*\n(.+\n)*?image\.paste.*\n", re.MULTILINE)


def with_intensity(package: Package, intensity: Intensity) -> Package:
    """For a package that saves `Preprocessing.image_processor()`. That of ordinary images comes back as it is."""
    if intensity == FULL:
        return package

    def write(folder: Path) -> None:
        package.write(folder)
        if (folder / "preprocessor_config.json").is_file():
            _ship_image_processor(folder)

    def reference(probes: Probes, dtype: torch.dtype) -> Outputs:
        if probes.images and probes.images[-1].parent.name == PROBE_FOLDER and probes.images[-1].name != _DEEP_PROBE:
            probes.images[-1].unlink()
            probes.images[-1] = _draw_deep_probe(probes.images[-1].with_name(_DEEP_PROBE), intensity)
        return package.reference(probes, dtype)

    card = package.card if isinstance(package.card, str) else card_with_intensity(package.card, intensity)
    return replace(package, write=write, reference=reference, card=card)


def card_with_intensity(card: Card, intensity: Intensity) -> Card:
    limits = [
        f"In images of more than 8 bits, {intensity}. The processor sees to that, with its own code.",
        "Give the processor a path, an array, or an image as Pillow opens it. Converting it, as a pipeline does, "
        "cuts it to 8 bits first, so give a pipeline processor.picture(path). TIFF files with many bands need "
        "tifffile, and DICOM files need pydicom.",
    ]
    if card.library == "onnx":
        return replace(card, limits=[limits[0], *card.limits])
    loading = "AutoImageProcessor.from_pretrained(path"
    snippet = card.snippet.replace(f"{loading})", f"{loading}, trust_remote_code=True)")
    if pipeline := _PIPELINE.search(snippet):
        picture = f'image = {pipeline[1]}.image_processor.picture("photo.jpg")  # or a 16-bit PNG, a TIFF or DICOM\n'
        snippet = _CONVERSION.sub(picture, snippet).replace(pipeline[0], f"{pipeline[0]}, trust_remote_code=True")
    return replace(card, snippet=snippet, limits=[*limits, *card.limits])


def _ship_image_processor(folder: Path) -> None:
    """With no stock class named, transformers asks for trust, where it would otherwise clip the samples in silence."""
    file, name = "image_processing_intensity", "IntensityImageProcessor"
    config = read_json(folder / "preprocessor_config.json")
    config |= {"image_processor_type": name, "auto_map": {"AutoImageProcessor": f"{file}.{name}"}}
    write_json(folder / "preprocessor_config.json", config)
    ship([f"burnish.models.{file}"], folder)


def _draw_deep_probe(path: Path, intensity: Intensity) -> Path:
    """A page for each band, with values that pass both ends of the range."""
    low, high = (0, 4095) if isinstance(intensity.range, str) else intensity.range
    random, pages = np.random.default_rng(0), []
    for _ in range(max(intensity.bands or [1])):
        shares = Image.fromarray(random.uniform(-0.1, 1.1, size=(6, 6)).astype(np.float32)).resize(_PROBE_SIZE)
        values = low + np.asarray(shares) * (high - low)
        fits_16_bits = low >= 0 and low + 255 <= high <= 65535
        pages.append(Image.fromarray(values.clip(0, 65535).astype(np.uint16) if fits_16_bits else values))
    pages[0].save(path, save_all=True, append_images=pages[1:])
    return path
