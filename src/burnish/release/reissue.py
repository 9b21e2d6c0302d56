"""A new release from one of burnish's own, which is checked against the trained model's stored outputs."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from burnish.errors import InputError
from burnish.release.manifest import PROBE_FOLDER, read_expectation, read_manifest
from burnish.release.package import Package
from burnish.release.shipped_code import foreign_code
from burnish.release.verify import check_files


def copy_package(folder: Path) -> Package:
    """The same files and the same card."""
    manifest = read_manifest(folder)
    expectation, hashes = read_expectation(folder, manifest), check_files(folder, manifest)
    if expectation is None or not hashes.passed or not (folder / "README.md").is_file():
        fault = hashes.note or "its card or its reference outputs are missing"
        raise InputError(f"{folder} is not as burnish wrote it: {fault}. Restore it from a copy.")
    if foreign := foreign_code(folder):
        raise InputError(f"{folder} carries code that burnish did not ship: {', '.join(foreign)}. Remove it.")
    names = [name for name in manifest.files if not name.startswith(f"{PROBE_FOLDER}/")]
    return Package(
        runner=manifest.runner,
        write=lambda out: copy_files(names, folder, out),
        reference=lambda probes, dtype: expectation.outputs,
        card=(folder / "README.md").read_text(encoding="utf-8"),
        texts=manifest.texts,
        options=manifest.options,
        reference_name=manifest.reference,
        stored=expectation,
        source=manifest.source,
        recipe=manifest.recipe,
    )


def copy_files(names: Iterable[str], folder: Path, out: Path) -> None:
    for name in names:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / name, out / name)
