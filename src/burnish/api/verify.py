"""`verify`: does a release compute what its model did?"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from burnish.api.statements import statements_from
from burnish.errors import InputError
from burnish.hardware.machine import choose_device
from burnish.models.pretrained import local_folder
from burnish.release.manifest import MANIFEST
from burnish.release.parity import Verification
from burnish.release.verify import verify_release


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
    settings: Mapping[str, Any] | None = None,
) -> Verification:
    """Run a release on raw inputs in a process without burnish, and compare each output with the reference's.

    The reference is the outputs stored in the release, or else the checkpoint `against`, which `arch` and the
    arguments after it describe as they do for `export`. The result's `passed` is the answer, and its `rows` hold each
    difference and tolerance.
    """
    if atol is not None and not 0 <= atol < float("inf"):
        raise InputError(f"--atol is {atol}. Give a finite number, 0 or more.")
    if against is None and (arch or image_size or mean or std or settings):
        raise InputError(
            "--arch, --image-size, --mean, --std and settings describe a checkpoint. Name it with --against."
        )
    path, device = Path(release).expanduser(), str(choose_device(device))
    # A release that lost its config.json is a failed check, not a bad argument.
    folder = path if (path / MANIFEST).is_file() or (path / "model.onnx").is_file() else local_folder(release)
    if against is None:
        return verify_release(folder, atol=atol, device=device, trust_remote_code=trust_remote_code)

    from burnish.release.vit.against import verify_against

    statements = statements_from(arch, image_size, mean, std, settings)
    return verify_against(folder, against, statements, atol, device, trust_remote_code)
