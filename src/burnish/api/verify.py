"""`verify`: does a release compute what its model did?"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from burnish.api.export import statements_from
from burnish.errors import InputError
from burnish.hardware.machine import choose_device
from burnish.models.pretrained import local_folder
from burnish.release import hub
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
        return verify_release(folder, atol=atol, device=device, trust_remote_code=trust_remote_code)

    from burnish.release.vit.against import verify_against

    statements = statements_from(arch, image_size, mean, std, resize, settings)
    return verify_against(folder, against, statements, atol, device, trust_remote_code)


def _folder_of(release: str | Path) -> Path:
    path = Path(release).expanduser()
    if (path / MANIFEST).is_file() or (path / "model.onnx").is_file():
        return path  # one that lost its config.json is a failed check, not a bad argument
    is_on_hub = isinstance(release, str) and len(path.parts) == 2 and not path.parent.exists()
    return hub.download(str(release)) if is_on_hub else local_folder(release)
