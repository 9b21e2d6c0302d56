"""Uploading a verified release to the Hugging Face Hub."""

import shlex
from pathlib import Path

from burnish.errors import InputError, MachineError


def check_name(repository: str) -> None:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repository)
    except ValueError as error:
        raise InputError(
            f'--push: "{repository}" is not a name on the Hub. Give one such as my-lab/my-model.'
        ) from error


def upload(folder: Path, repository: str) -> str:
    """A new repository is private. Returns its address."""
    from huggingface_hub import HfApi

    try:
        hub = HfApi()
        created = hub.create_repo(repository, private=True, exist_ok=True)
        hub.upload_folder(repo_id=created.repo_id, folder_path=folder, commit_message="Add a verified release")
    except Exception as error:  # the client raises its transport's own errors, which differ by version
        reason = str(error).strip().partition("\n")[0]
        raise MachineError(
            f"The release in {folder} is verified, but it could not be uploaded ({reason}). Log in with `hf auth login`, "
            f"then run: {shlex.join(['hf', 'upload', '--private', repository, str(folder)])}"
        ) from error
    return str(created)
