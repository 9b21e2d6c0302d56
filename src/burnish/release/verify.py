"""The release check: the numbers from a fresh process, then the files' hashes."""

from pathlib import Path

from burnish.errors import InputError
from burnish.files import sha256
from burnish.release import fresh_process
from burnish.release.manifest import MANIFEST, Expectation, Manifest, read_expectation, read_manifest
from burnish.release.parity import Row, Verification, compare
from burnish.release.shipped_code import foreign_code


def verify_release(
    folder: Path, *, atol: float | None = None, device: str = "cpu", trust_remote_code: bool = False
) -> Verification:
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} has no {MANIFEST}, so there is nothing to compare it with. Name a burnish release.")
    manifest = read_manifest(folder)
    if not trust_remote_code:
        refuse_foreign_code(folder)
    expectation = read_expectation(folder, manifest)
    if expectation is None:
        rows = [Row("reference outputs", False, note="missing or damaged")]
    else:
        with fresh_process.started() as process:
            rows = check_numbers(process, folder, expectation, atol, device)
    return Verification([*rows, _check_files(folder, manifest)], manifest.reference, device)


def refuse_foreign_code(folder: Path) -> None:
    if foreign := foreign_code(folder):
        raise InputError(
            f"{folder} carries code that burnish did not ship: {', '.join(foreign)}. Verifying would run it. "
            "Read it, and if you trust it add --trust-remote-code."
        )


def check_numbers(
    process: fresh_process.FreshProcess,
    folder: Path,
    expectation: Expectation,
    atol: float | None = None,
    device: str = "cpu",
) -> list[Row]:
    if expectation.runner not in {path.stem for path in fresh_process.RUNNERS.glob("*.py")}:
        raise InputError(
            f'{folder} is a release of a kind that this burnish lacks ("{expectation.runner}"). Upgrade it.'
        )
    try:
        found = process.run(expectation.runner, folder, expectation.probes, device)
    except fresh_process.DoesNotRun as error:
        return [Row("loads and runs", False, note=" ".join(str(error).split())[:300])]
    allowed = {name: atol if atol is not None and limit else limit for name, limit in expectation.tolerances.items()}
    return compare(expectation.outputs, found, allowed)


def _check_files(folder: Path, manifest: Manifest) -> Row:
    faults = []
    for name, digest in manifest.files.items():
        if not (folder / name).is_file():
            faults.append(f"{name} is missing")
        elif sha256(folder / name) != digest:
            faults.append(f"{name} has changed")
    return Row("file hashes", not faults, len(faults), 0, "; ".join(faults))
