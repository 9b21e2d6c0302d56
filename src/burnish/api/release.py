"""`export` writes a verified release from a checkpoint, a run or another release, and `verify` checks one again."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from burnish import signals
from burnish.api.kept import checkpoint_package, spot_check_of, with_pins_of
from burnish.api.request import StrPath
from burnish.api.stages import require_kept_files
from burnish.config.recipes import RECIPES, formats
from burnish.config.resolve import build
from burnish.config.shared import Section
from burnish.config.vit import ViTSettings
from burnish.console import say
from burnish.errors import InputError, import_extra
from burnish.files import require_space, writing
from burnish.hardware.machine import DTYPES, choose_device
from burnish.inference import recipe_of
from burnish.models.pretrained import local_folder, quiet_transformers
from burnish.release import hub
from burnish.release.destination import check_destination
from burnish.release.manifest import MANIFEST, read_manifest
from burnish.release.onnx_file import require_onnx
from burnish.release.package import Package
from burnish.release.parity import Verification
from burnish.release.publish import copy_package, publish
from burnish.release.verify import verify_release
from burnish.release.vit.formats import vit_package
from burnish.release.vit.source import Statements, read_source, run_of_checkpoint
from burnish.runs import Run, is_run


def export(
    source: StrPath,
    out: StrPath,
    *,
    format: str = "transformers",
    dtype: str = "fp32",
    arch: str | None = None,
    image_size: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    resize: str | None = None,
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    push: str | None = None,
) -> Verification:
    """Write `source` as a release in `out`, and verify it. A release that fails is set aside, and `CheckFailed` raised.

    `arch` (a name in timm), `image_size`, `mean`, `std`, `resize` and `settings` (such as `{"vit.num_heads": 16}`) say
    what a checkpoint's shapes cannot. `push` names a repository on the Hub, which gets the release once it has passed.
    """
    for flag, value, choices in (("--format", format, formats()), ("--dtype", dtype, DTYPES)):
        if value not in choices:
            raise InputError(f'There is no {flag} "{value}". Choose one of: {", ".join(choices)}.')
    statements = statements_from(arch, image_size, mean, std, resize, settings)
    destination = check_destination(source, out, overwrite=overwrite)
    if push is not None:
        hub.check_name(push)
    if format == "onnx":
        require_onnx()
    elif format == "timm":
        import_extra("timm", "timm", "The timm format")

    with signals.stop_at_once(), with_pins_of(Path(source)):
        package = _package(source, format, dtype, statements)
        spot_check, not_checked = spot_check_of(Path(source))
        if spot_check and statements != Statements():
            spot_check, not_checked = None, "The release is to differ from what the run measured, as you have asked."
        package = replace(package, spot_check=spot_check, not_checked=not_checked)
        for note in package.assumptions:
            say(note)
        if Path(source).is_file():
            require_space(destination, Path(source).stat().st_size // 2, "the release")  # it may hold an optimizer too
        say(f"Writing the release and verifying it against {package.reference_name}")
        verification = publish(package, destination, dtype=dtype)
        if push is not None:
            say(f"Uploaded to {hub.upload(destination, push)}")
    return verification


def write_unverified(checkpoint: Path, folder: Path) -> None:
    """Only for loading again at once."""
    with with_pins_of(checkpoint):
        package = _package(checkpoint, "transformers", "fp32", Statements())
        for note in package.assumptions:
            say(note)
        with quiet_transformers(), writing(folder):
            package.write(folder)


def _package(source: StrPath, format: str, dtype: str, statements: Statements) -> Package:
    path = Path(source).expanduser()
    run, release = run_of_checkpoint(path), path / "release" if is_run(path) else path
    manifest = read_manifest(release) if (release / MANIFEST).is_file() else None
    runner, stored_as = (manifest.runner, manifest.dtype) if manifest else (None, "fp32")
    owner = Run(path) if is_run(path) else run
    kind = owner.summary["recipe"] if owner else recipe_of(release) if runner else None
    spec, is_plain = RECIPES.get(kind or ""), statements == Statements()

    if run:
        require_kept_files(run)
    if runner and runner.endswith("_onnx"):
        raise InputError(f"{source} is an ONNX release, which cannot be converted. Name what it was made from.")
    if runner == f"vit_{format}" and is_plain and stored_as == "fp32":
        return copy_package(release)
    if kind is None or (spec and spec.vit_origin) or (runner or "").startswith("vit_"):
        return vit_package(read_source(source, statements), format)

    if kind == "fit":
        raise InputError(f"{source} holds your own module, which burnish cannot rebuild. Save it from your program.")
    if run is None and runner is None:
        raise InputError(f"The run {source} has no release yet. Finish it with: burnish resume {source}")
    if not is_plain:
        raise InputError(f"{source} knows its architecture and its preprocessing. Leave out what describes them.")
    if format == "transformers":
        if stored_as not in ("fp32", dtype):
            raise InputError(f"{source} has {stored_as} weights. Name the run that it was made from.")
        return checkpoint_package(run, path) if run else copy_package(release)
    if spec is None or format not in spec.exporters:
        raise InputError(f"A {kind} model cannot be written as {format}. Choose --format transformers.")
    if run:
        raise InputError(
            f"{format} is written from a release. Release this checkpoint first, and then name that folder."
        )
    return resolve_name(spec.exporters[format])(release, [str(path)])


class _Settings(Section):
    vit: ViTSettings = ViTSettings()


def statements_from(
    arch: str | None,
    image_size: int | None,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    resize: str | None,
    settings: Mapping[str, Any] | None,
) -> Statements:
    if image_size is not None and image_size < 1:
        raise InputError(f"--image-size is {image_size}. Give a number of pixels, such as 224.")
    if resize not in (None, "crop", "squash"):
        raise InputError(f'There is no --resize "{resize}". Choose crop or squash.')
    vit = build(_Settings, [("", settings or {})]).vit.model_dump(exclude_none=True)
    mean, std = _per_channel("--mean", mean), _per_channel("--std", std)
    if std and min(std) <= 0:
        raise InputError(f"--std is {list(std)}. Give numbers above 0.")

    return Statements(arch, image_size, mean, std, resize, vit)


def _per_channel(flag: str, values: Sequence[float] | None) -> tuple[float, ...] | None:
    if values is None:
        return None
    if len(values) not in (1, 3) or not all(math.isfinite(value) and abs(value) <= 1 for value in values):
        raise InputError(
            f"{flag} is {list(values)}. Give one number, or one each for red, green and blue, "
            "for pixels that run from 0 to 1."
        )
    return tuple(map(float, values)) * (3 // len(values))


def verify(
    release: str | Path,
    *,
    against: str | Path | None = None,
    atol: float | None = None,
    device: str = "cpu",
    trust_remote_code: bool = False,
    arch: str | None = None,
    image_size: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    resize: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Verification:
    """Run a release on raw inputs in a process without burnish, and compare each output with the reference's.

    The reference is the outputs stored in the release, or else the checkpoint `against`, which `arch` and the
    arguments after it describe as they do for `export`. The result's `passed` is the answer, and its `rows` hold each
    difference and tolerance.
    """
    if atol is not None and not 0 <= atol < float("inf"):
        raise InputError(f"--atol is {atol}. Give a finite number, 0 or more.")
    if against is None and (arch or image_size or mean or std or resize or settings):
        raise InputError("--arch, --mean and the like describe a checkpoint. Name it with --against.")
    device, folder = str(choose_device(device)), _folder_of(release)
    if against is None:
        spot_check, not_checked = spot_check_of(folder)
        return verify_release(
            folder,
            atol=atol,
            device=device,
            trust_remote_code=trust_remote_code,
            spot_check=spot_check,
            not_checked=not_checked,
        )

    from burnish.release.vit.against import verify_against

    statements = statements_from(arch, image_size, mean, std, resize, settings)
    return verify_against(folder, against, statements, atol, device, trust_remote_code)


def _folder_of(release: str | Path) -> Path:
    path = Path(release).expanduser()
    if (path / MANIFEST).is_file() or (path / "model.onnx").is_file():
        return path  # one that lost its config.json is a failed check, not a bad argument
    is_on_hub = isinstance(release, str) and len(path.parts) == 2 and not path.parent.exists()
    return hub.download(str(release)) if is_on_hub else local_folder(release)
