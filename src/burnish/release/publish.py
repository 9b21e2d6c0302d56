"""Write a release aside, verify it there, and only then give it its name."""

import shutil
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from burnish.errors import CheckFailed, InputError
from burnish.files import scratch_folder
from burnish.models.pretrained import quiet_transformers
from burnish.release import fresh_process
from burnish.release.card import Facts, render_card, with_verification
from burnish.release.destination import keep_failed, put_in_place
from burnish.release.int8 import Task, quantise
from burnish.release.lineage import carry_over
from burnish.release.manifest import PROBE_FOLDER, read_expectation, read_manifest, write_manifest
from burnish.release.package import Expectation, Package, Probes, draw_probe_images
from burnish.release.parity import Row, Verification, tolerances
from burnish.release.rounding import compare_rounded, round_weights
from burnish.release.shipped_code import foreign_code
from burnish.release.verify import check_examples, check_files, check_numbers, outputs_of


class ReleaseFailed(CheckFailed):
    def __init__(self, verification: Verification, kept_at: Path) -> None:
        ending = f"The release does not compute what the model does. It is set aside in {kept_at}; do not use it."
        if verification.int8:
            ending = (
                f"In int8 this model loses too much. It is set aside in {kept_at}; do not use it. "
                "Leave out --dtype int8, or allow a larger loss on the task with --int8.max_loss."
            )
        super().__init__("\n".join([*verification.lines(), ending]))
        self.verification, self.kept_at = verification, kept_at


def publish(
    package: Package, destination: Path, facts: Facts | None = None, dtype: str = "fp32", task: Task | str = ""
) -> Verification:
    """`task` is what an int8 release is measured on, or the reason why it cannot be."""
    if facts:
        package = replace(package, recipe=facts.summary["recipe"])
    with fresh_process.started() as process, scratch_folder(destination) as folder:
        with quiet_transformers():
            package.write(folder)
            if not package.stored:
                _name_the_torchvision_processor(folder)
            expectation = expectation_of(package, folder)
        rows, reference, int8 = check_numbers(process, folder, expectation), expectation.reference, None
        if all(row.passed for row in rows):
            rows += check_examples(process, folder, expectation, package.spot_check)
        if dtype == "int8" and all(row.passed for row in rows):
            assert package.quantiser
            run = partial(outputs_of, process, folder, expectation.runner, expectation.probes)
            in_fp32 = Row(f"{len(rows)} checks before rounding", True, note="in fp32")
            rows, expectation, int8 = quantise(package.quantiser, folder, expectation, run, task)
            rows.insert(0, in_fp32)
        elif dtype != "fp32" and all(row.passed for row in rows):
            more, expectation = _round(process, folder, expectation, dtype)
            rows += more
        verification = Verification(rows, reference, "cpu", package.assumptions, package.not_checked, int8)

        card = package.card
        if isinstance(card, str):
            bases = carry_over([str(package.converted_from)] if package.converted_from else [], folder)
            text = with_verification(card, verification)
        else:
            bases = carry_over(card.base_models, folder)
            text = render_card(card, facts, verification, bases, package)
        (folder / "README.md").write_text(text, encoding="utf-8")
        write_manifest(folder, expectation, package, dtype=dtype, int8=int8, bases=bases)
        for path in filter(Path.is_file, folder.rglob("*")):  # safetensors makes its files private, whatever the umask
            shutil.copymode(folder / "README.md", path)
        if not verification.passed:
            raise ReleaseFailed(verification, keep_failed(folder, destination, verification.lines()))
        put_in_place(folder, destination)
    return verification


def _name_the_torchvision_processor(folder: Path) -> None:
    """Under the plain name transformers 4 resizes with Pillow, which rounds otherwise. Version 5 knows both names."""
    for path in folder.glob("*processor_config.json"):
        path.write_bytes(path.read_bytes().replace(b'"BitImageProcessor"', b'"BitImageProcessorFast"'))


def expectation_of(package: Package, folder: Path) -> Expectation:
    """Put the probe images under `folder`, and find what must come of them."""
    place = folder / PROBE_FOLDER
    place.mkdir()
    if package.stored:
        images = [Path(shutil.copyfile(path, place / path.name)) for path in package.stored.probes.images]
        return replace(package.stored, runner=package.runner, probes=replace(package.stored.probes, images=images))
    probes = Probes(draw_probe_images(place) if package.uses_images else [], package.texts, package.options)
    with torch.no_grad():
        outputs = package.reference(probes, torch.float32)
        allowed = tolerances(outputs, package.reference(probes, torch.float64))
    return Expectation(package.runner, probes, outputs, allowed, package.reference_name)


def _round(
    process: fresh_process.FreshProcess, folder: Path, exact: Expectation, dtype: str
) -> tuple[list[Row], Expectation]:
    """From here on the release must reproduce its own outputs, which can be asked as strictly as before."""
    round_weights(folder, dtype)
    found = outputs_of(process, folder, exact.runner, exact.probes)
    if isinstance(found, Row):
        return [found], exact
    rows = compare_rounded(exact.outputs, found, dtype)
    if not all(row.passed for row in rows):
        return rows, exact
    reference = f"its own outputs when it was made, with {dtype} weights (in fp32 it had matched {exact.reference})"
    allowed = {name: limit for name, limit in exact.tolerances.items() if name in found}  # ONNX shows no inner layer
    return rows, replace(
        exact, outputs={name: found[name] for name in allowed}, tolerances=allowed, reference=reference
    )


def copy_package(folder: Path) -> Package:
    """One of burnish's own releases again: the same files and card, checked against the stored outputs."""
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
        converted_from=folder,
    )


def copy_files(names: Iterable[str], folder: Path, out: Path) -> None:
    for name in names:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / name, out / name)
