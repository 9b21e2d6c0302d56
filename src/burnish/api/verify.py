"""`verify`: does a release compute what its model did?"""

from pathlib import Path

from burnish.errors import InputError
from burnish.hardware.machine import choose_device
from burnish.models.pretrained import local_folder
from burnish.release.manifest import MANIFEST
from burnish.release.parity import Verification
from burnish.release.verify import verify_release


def verify(
    release: str | Path, *, atol: float | None = None, device: str = "cpu", trust_remote_code: bool = False
) -> Verification:
    """Run a release on raw inputs in a process without burnish, and compare each output with the reference's.

    The result's `passed` is the answer, and its `rows` hold each difference and tolerance.
    """
    if atol is not None and not 0 <= atol < float("inf"):
        raise InputError(f"--atol is {atol}. Give a finite number, 0 or more.")
    # A release that lost its config.json is a failed check, not a bad argument.
    folder = Path(release) if (Path(release) / MANIFEST).is_file() else local_folder(release)
    return verify_release(folder, atol=atol, device=str(choose_device(device)), trust_remote_code=trust_remote_code)
