"""Write a release aside, verify it there, and only then give it its name."""

import shutil
from pathlib import Path

import torch

from burnish.errors import CheckFailed
from burnish.files import staged_folder
from burnish.models.pretrained import quiet_transformers
from burnish.release import fresh_process
from burnish.release.card import Facts, render_card
from burnish.release.manifest import PROBE_FOLDER, Expectation, write_manifest
from burnish.release.package import Package, Probes
from burnish.release.parity import Verification, tolerances
from burnish.release.probes import draw_probe_images
from burnish.release.verify import check_numbers


class ReleaseFailed(CheckFailed):
    def __init__(self, verification: Verification, kept_at: Path) -> None:
        ending = f"The release does not compute what the model does. It is set aside in {kept_at}; do not use it."
        super().__init__("\n".join([*verification.lines(), ending]))
        self.verification = verification


def publish(package: Package, destination: Path, facts: Facts | None = None) -> Verification:
    failed = destination.with_name(f"{destination.name}-failed")
    with fresh_process.started() as process, staged_folder(destination) as folder:
        with quiet_transformers():
            package.write(folder)
            expectation = _expectation(package, folder)
        verification = Verification(check_numbers(process, folder, expectation), expectation.reference)
        (folder / "README.md").write_text(render_card(package.card, facts, verification), encoding="utf-8")
        write_manifest(folder, expectation)
        shutil.rmtree(failed, ignore_errors=True)
        if not verification.passed:
            folder.rename(failed)
            raise ReleaseFailed(verification, failed)
    return verification


def _expectation(package: Package, folder: Path) -> Expectation:
    (folder / PROBE_FOLDER).mkdir()
    images = draw_probe_images(folder / PROBE_FOLDER) if package.uses_images else []
    probes = Probes(images, package.texts, package.options)
    with torch.no_grad():
        outputs = package.reference(probes, torch.float32)
        allowed = tolerances(outputs, package.reference(probes, torch.float64))
    return Expectation(package.runner, probes, outputs, allowed, package.reference_name)
