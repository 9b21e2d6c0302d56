"""Where a release may go, and what becomes of whatever was there. The rule itself is in `outputs`."""

import re
from contextlib import suppress
from itertools import count
from pathlib import Path

from burnish import outputs, signals
from burnish.errors import InputError
from burnish.files import sha256
from burnish.release.manifest import MANIFEST, read_manifest
from burnish.runs import Run, is_run

_CARD, _FAILED = "README.md", "VERIFICATION-FAILED.txt"
# Loaders would read such a file, and the release was verified without it.
_READ_ON_LOADING = re.compile(
    r"\w*config\.json|(tokenizer|added_tokens|special_tokens_map|modules)\.json|[\w.]+\.index\.json"
    r"|(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|onnx|onnx\.data|bin)"
)


def check_destination(source: outputs.StrPath, out: outputs.StrPath, *, overwrite: bool) -> Path:
    """Refuse a folder that `release` must not write, and return its real path."""
    origin, destination, spelled = outputs.real_path(source), outputs.real_path(out), Path(out).expanduser().absolute()
    if destination in (origin, *origin.parents) or destination == outputs.real_path(origin / "release"):
        raise InputError(f"--out {destination} holds the source, which would be lost. Name a new folder.")
    outputs.refuse_run_entry(out)
    for folder in (destination, spelled):
        if folder.name.casefold() == "release" and _keeps_its_release(outputs.real_path(folder.parent), origin):
            raise InputError(
                f"--out {out} is the release of the run {folder.parent}, which its summary and report describe. "
                "Name a new folder."
            )
    if outputs.is_occupied(destination):
        if not (destination / MANIFEST).is_file():
            raise InputError(f"--out {destination} exists, and is not a release. Name a new or an empty folder.")
        if not overwrite:
            raise InputError(f"--out {destination} holds a release already. Name a new folder, or add --overwrite.")
        read_manifest(destination)  # a file of that name need not be ours
    return destination


def put_in_place(folder: Path, destination: Path) -> None:
    """Give a verified release its name, and remove the failed tries at it."""
    _replace(folder, destination)
    for failed in list(destination.parent.iterdir()):
        if re.fullmatch(rf"{re.escape(destination.name)}-failed(-\d+)?", failed.name) and _has_failed(failed):
            outputs.remove_written(failed, _written(failed, destination))


def keep_failed(folder: Path, destination: Path, reasons: list[str]) -> Path:
    """Set a release aside beside `destination`, in the place of an earlier failure but of nothing else."""
    (folder / _FAILED).write_text("\n".join([*reasons, ""]), encoding="utf-8")
    names = (destination.with_name(f"{destination.name}-failed{f'-{n}' * (n > 1)}") for n in count(1))
    failed = next(name for name in names if _has_failed(name) or not (name.exists() or name.is_symlink()))
    _replace(folder, failed)
    return failed


def _keeps_its_release(run: Path, source: Path) -> bool:
    """Only a run that has no release yet takes one from outside its pipeline, and only of its own checkpoints."""
    if not is_run(run) or Run(run).summary["recipe"] == "fit":
        return False
    return outputs.is_occupied(run / "release") or run not in source.parents


def _has_failed(folder: Path) -> bool:
    return (folder / _FAILED).is_file() and not folder.is_symlink()


def _replace(new: Path, old: Path) -> None:
    with signals.held():
        outputs.replace_folder(new, old, _written(old, new), lambda name: bool(_READ_ON_LOADING.fullmatch(name)))


def _written(release: Path, successor: Path) -> outputs.Written:
    """An older manifest has no hash of the card, which can then go only if its successor's is the same."""
    with suppress(InputError):
        manifest = read_manifest(release)
        card = manifest.card_sha256 or sha256(successor / _CARD)
        return {**manifest.files, _CARD: card, MANIFEST: None, _FAILED: None}
    return {}
