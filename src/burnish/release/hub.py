"""Releases on the Hugging Face Hub."""

import shlex
from contextlib import suppress
from pathlib import Path

from burnish.errors import InputError, MachineError
from burnish.models.pretrained import local_folder
from burnish.release.manifest import MANIFEST, read_manifest

_OTHER_FORMATS = ["*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "onnx/*"]


def check_name(repository: str) -> None:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repository)
    except ValueError as error:
        raise InputError(
            f'--push: "{repository}" is not a name on the Hub. Give one such as my-lab/my-model.'
        ) from error


def download(repository: str) -> Path:
    """A check needs more than a model does: the folder's code, its probes and its reference outputs."""
    from huggingface_hub import snapshot_download

    with suppress(Exception):  # `local_folder` meets the same fault, and explains it
        folder = Path(snapshot_download(repository, ignore_patterns=_OTHER_FORMATS))
        if any(path.suffix in (".safetensors", ".onnx") for path in folder.iterdir()):
            return folder
    return local_folder(repository)


def upload(folder: Path, repository: str) -> str:
    """A new repository is private. Files that the user keeps in the folder stay at home. Returns its address."""
    from huggingface_hub import HfApi

    own = [*read_manifest(folder).files, MANIFEST, "README.md"]
    try:
        hub = HfApi()
        created = hub.create_repo(repository, private=True, exist_ok=True)
        hub.upload_folder(
            repo_id=created.repo_id, folder_path=folder, allow_patterns=own, commit_message="Add a verified release"
        )
    except Exception as error:  # the client raises its transport's own errors, which differ by version
        reason = str(error).strip().partition("\n")[0]
        raise MachineError(
            f"The release in {folder} is verified, but it could not be uploaded ({reason}). Log in with "
            f"`hf auth login`, then run: {shlex.join(['hf', 'upload', '--private', repository, str(folder)])}"
        ) from error
    return str(created)
