"""`burnish.json` and `verification/`: what lets anyone verify a release without the run that made it."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from burnish import __version__
from burnish.errors import InputError
from burnish.files import read_json, sha256, write_json
from burnish.release.int8_report import Int8Report
from burnish.release.lineage import Base
from burnish.release.package import Expectation, Outputs, Package, Probes

FORMAT = 1
MANIFEST = "burnish.json"
PROBE_FOLDER = "verification"
_REFERENCE = f"{PROBE_FOLDER}/reference.safetensors"
# Owners edit the card before they publish, and it computes nothing.
_UNHASHED = {MANIFEST, "README.md"}


class Manifest(BaseModel):
    format: int
    burnish: str
    recipe: str | None = None
    runner: str
    images: list[str]
    texts: list[str]
    options: dict[str, Any]
    reference: str
    tolerances: dict[str, float]
    reference_texts: dict[str, list[str]]
    source: dict[str, Any] | None = None
    dtype: Literal["fp32", "bf16", "fp16", "int8"] = "fp32"
    int8: Int8Report | None = None
    bases: list[Base] | None = None
    files: dict[str, str]
    card_sha256: str | None = None
    """Only to tell an edited card from burnish's own. Verification ignores it."""


def write_manifest(folder: Path, expectation: Expectation, package: Package, **about: Any) -> None:
    outputs, probes = expectation.outputs, expectation.probes
    tensors = {name: value.contiguous().clone() for name, value in outputs.items() if isinstance(value, Tensor)}
    save_file(tensors, folder / _REFERENCE)
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    manifest = Manifest(
        format=FORMAT,
        burnish=__version__,
        runner=expectation.runner,
        images=[path.name for path in probes.images],
        texts=probes.texts,
        options=probes.options,
        reference=expectation.reference,
        tolerances=expectation.tolerances,
        reference_texts={name: value for name, value in outputs.items() if isinstance(value, list)},
        recipe=package.recipe,
        source=package.source,
        **about,
        files={name: sha256(folder / name) for name in names if name not in _UNHASHED},
        card_sha256=sha256(folder / "README.md"),
    )
    write_json(folder / MANIFEST, manifest.model_dump())


def read_manifest(folder: Path) -> Manifest:
    stored = read_json(folder / MANIFEST)
    if isinstance(stored, dict) and isinstance(stored.get("format"), int) and stored["format"] > FORMAT:
        raise InputError(
            f"{folder} has release format {stored['format']}, and this burnish reads {FORMAT}. Upgrade it."
        )
    try:
        manifest = Manifest.model_validate(stored)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{folder / MANIFEST} is damaged ({fault['loc']}: {fault['msg']}). Fetch it again.") from error
    for name in (*manifest.files, *manifest.images):
        if Path(name).anchor or ".." in Path(name).parts:
            raise InputError(f'{folder / MANIFEST} names "{name}", which is outside the release. Fetch it again.')
    return manifest


def read_expectation(folder: Path, manifest: Manifest) -> Expectation | None:
    """None where the reference outputs are missing or unreadable."""
    try:
        outputs: Outputs = {**load_file(folder / _REFERENCE), **manifest.reference_texts}
    except (OSError, SafetensorError):
        return None
    if not outputs or set(outputs) != set(manifest.tolerances):
        return None
    probes = Probes([folder / PROBE_FOLDER / name for name in manifest.images], manifest.texts, manifest.options)
    return Expectation(manifest.runner, probes, outputs, manifest.tolerances, manifest.reference)
