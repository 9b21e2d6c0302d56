"""What a run recorded for a few validation examples: keeping it, finding it again, and holding a release to it."""

import hashlib
import json
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from burnish.data.preprocessing import Preprocessing, preprocessing_of
from burnish.errors import InputError
from burnish.files import sha256, staged_file
from burnish.readers.intensity import FULL
from burnish.readers.picture import orientation
from burnish.release.package import Outputs, Probes, SpotCheck
from burnish.release.parity import Row

EXAMPLES = 8

# The release computes in fp32 from the file, and the run in its own precision, from features kept in 16 bits.
# Another model's rows lie about their whole length away.
_TOLERANCES = {"fp32": 0.02, "fp16": 0.1, "bf16": 0.25}
_SHARE_OF_OTHER_TEXTS = 0.25  # a near tie between two tokens changes the rest of a text
# Fine-tuning may move an output by less than a 16-bit tolerance, so the run's other steps are a second yardstick.
_SHARE_OF_TOLERANCE_UNQUESTIONED, _TIMES_NEARER = 0.2, 3


def class_token_check(files: Sequence[str], class_tokens: Tensor) -> SpotCheck:
    """For a release that `vit_package` writes. The tokens are those through any head."""
    return SpotCheck(Probes([Path(file) for file in files], []), {"cls, a batch": class_tokens})


class NotAtHand(Exception):
    """Why the check cannot be made, as a sentence that names no path."""


class SpotChecks:
    """Those of a run, by step. Each lies beside the evaluations of that step."""

    def __init__(self, run: Path) -> None:
        self._folder = run / "evaluations"

    def has(self, step: int) -> bool:
        with suppress(NotAtHand):
            return bool(_load(self._path(step)))
        return False

    def write(self, step: int, check: SpotCheck, precision: str, digests: Mapping[str, str]) -> None:
        """`digests` name the images as the data check found them."""
        images = [str(path) for path in check.examples.images]
        about: dict[str, Any] = {
            "images": [[path, digests.get(path) or _digest(path)] for path in images],
            "texts": check.examples.texts,
            "options": check.examples.options,
            "tolerance": _TOLERANCES[precision] if check.tolerance is None else check.tolerance,
            "as_files": check.as_files,
            "outputs": {name: value if isinstance(value, list) else None for name, value in check.outputs.items()},
        }
        if all(_digest(path) == digest for path, digest in about["images"]):  # else the model saw a stand-in
            tensors = {name: value for name, value in check.outputs.items() if isinstance(value, Tensor)}
            _store(self._path(step), about, {name: value.detach().cpu().float() for name, value in tensors.items()})

    def read(self, step: int) -> SpotCheck:
        if not self._path(step).is_file():
            raise NotAtHand("The run recorded no results for these weights.")
        about, tensors = _load(self._path(step))
        if any(_digest(path) != digest for path, digest in about["images"]):
            raise NotAtHand("The run's validation images have moved or changed.")
        examples = Probes([Path(path) for path, _ in about["images"]], about["texts"], about["options"])
        outputs = {name: tensors[name] if texts is None else texts for name, texts in about["outputs"].items()}
        others: list[Outputs] = []
        for file in sorted(set(self._files()) - {self._path(step)}):
            with suppress(NotAtHand):
                others.append({**_load(file)[1]})
        return SpotCheck(examples, outputs, about["tolerance"], about["as_files"], others)

    def follow_moved_images(self, digests: Mapping[str, str]) -> None:
        for file in self._files():
            with suppress(NotAtHand):
                about, tensors = _load(file)
                lost = {digest for path, digest in about["images"] if digests.get(path) != digest}
                if moved := {digest: path for path, digest in digests.items() if digest in lost}:
                    about["images"] = [[moved.get(digest, path), digest] for path, digest in about["images"]]
                    _store(file, about, tensors)

    def _files(self) -> list[Path]:
        return list(self._folder.glob("outputs-step-*.safetensors"))

    def _path(self, step: int) -> Path:
        return self._folder / f"outputs-step-{step:06d}.safetensors"


def _store(path: Path, about: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    own = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    text = json.dumps(about)
    with staged_file(path) as aside:
        aside.write_bytes(save(own, {"about": f"{_checksum(text, own)} {text}"}))


def _load(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Damaged outputs must not be believed: they would fail a release that is right."""
    with suppress(OSError, SafetensorError, ValueError, LookupError, TypeError), safe_open(path, "pt") as file:
        names, (checksum, text) = file.keys(), file.metadata()["about"].split(" ", 1)
        tensors = {name: file.get_tensor(name).clone() for name in names}
        if checksum == _checksum(text, tensors):
            return json.loads(text), tensors
    raise NotAtHand("The run's record of its results is damaged.")


def _checksum(text: str, tensors: dict[str, Tensor]) -> str:
    return hashlib.sha256(text.encode() + save(tensors)).hexdigest()


def _digest(path: str) -> str | None:
    try:
        return sha256(path)[:32]  # as the data check names files
    except OSError:
        return None


@contextmanager
def as_given_to_a_release(check: SpotCheck, release: Path, runner: str) -> Iterator[Probes]:
    """The files themselves, but for those that take more than `Image.open` to read as the run did.

    A turned or transparent picture is the caller's to put right, as each card shows, and a large JPEG was decoded at a
    fraction of its size.
    """
    examples = check.examples
    if check.as_files or not examples.images:
        yield replace(examples)
        return
    preprocessing = preprocessing_of(release) or Preprocessing(224)
    with tempfile.TemporaryDirectory(prefix="burnish-examples-") as scratch:
        images = list(examples.images)
        for number, path in enumerate(images):
            picture = preprocessing.open(path, max(256, *preprocessing.size))
            if runner == "vit_timm":
                picture = _sized_for_timm(picture, preprocessing)
            if not _opens_as(path, picture, preprocessing):
                images[number] = Path(scratch, f"{number}.png")
                picture.save(images[number], compress_level=1)
        yield replace(examples, images=images)


def _sized_for_timm(picture: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """timm may crop one pixel further along than the run did. Of this it makes the very pixels that the run saw."""
    seen = Image.fromarray(preprocessing.resized(picture).permute(1, 2, 0).numpy())
    side = preprocessing.resize if isinstance(preprocessing.resize, int) else seen.width
    framed = Image.new("RGB", (side, side))
    framed.paste(seen, (round((side - seen.width) / 2), round((side - seen.height) / 2)))
    return framed


def _opens_as(path: Path, picture: Image.Image, preprocessing: Preprocessing) -> bool:
    with suppress(OSError, ValueError, InputError), Image.open(path) as image:
        if image.size == picture.size and orientation(image) == 1:
            # A release of deep images carries a processor that reads them itself.
            opened = image.convert("RGB") if preprocessing.intensity == FULL else preprocessing.open(image)
            return opened.tobytes() == picture.tobytes()
    return False


def compare_recorded(check: SpotCheck, found: Outputs) -> list[Row]:
    """The rows go into the model card, so they quote nothing."""
    assert check.tolerance is not None
    rows = []
    for name, recorded in check.outputs.items():
        title, given = f"{name.partition(',')[0]}, validation examples", found.get(name)
        if isinstance(recorded, list) and isinstance(given, list) and len(given) == len(recorded):
            other, allowed = sum(map(str.__ne__, recorded, given)), max(1, int(_SHARE_OF_OTHER_TEXTS * len(recorded)))
            rows.append(Row(title, other <= allowed, other, allowed, "against the run's own"))
        elif isinstance(recorded, Tensor) and isinstance(given, Tensor) and given.shape == recorded.shape:
            error = _largest_relative_error(recorded, given)
            if _SHARE_OF_TOLERANCE_UNQUESTIONED * check.tolerance < error and _is_of_another_step(check, name, given):
                rows.append(Row(title, False, error, note="these are the outputs of another step of the run"))
            else:
                note = "relative, against the run's own"
                rows.append(Row(title, error <= check.tolerance, error, check.tolerance, note))
        else:
            rows.append(Row(title, False, note="the release does not give this output, in the run's shape"))
    return rows


def _is_of_another_step(check: SpotCheck, name: str, given: Tensor) -> bool:
    def distance(outputs: Outputs) -> float:
        recorded = outputs.get(name)
        if isinstance(recorded, Tensor) and recorded.shape == given.shape:
            return float((given.double() - recorded).norm())
        return math.inf

    return any(_TIMES_NEARER * distance(other) < distance(check.outputs) for other in check.of_other_steps)


def _largest_relative_error(recorded: Tensor, given: Tensor) -> float:
    """Of any one example. A row that is nearly zero, or a single score, is judged by the length of the others."""
    ours, theirs = (side.double().reshape(len(side), -1) for side in (recorded, given))
    lengths = ours.norm(dim=1)
    scale = lengths.clamp_min(max(float(lengths.square().mean().sqrt()), 1e-12))
    return float(((ours - theirs).norm(dim=1) / scale).nan_to_num(1e9, 1e9).max())
