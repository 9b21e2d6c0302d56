"""Other people's models: finding the folder, loading it strictly, and reading its licence."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from burnish.console import can_draw, say
from burnish.errors import BurnishError, InputError, MachineError
from burnish.models.folders import RUNTIME_NAMES, has_torch_weights, runtime_of
from burnish.runs import is_run
from burnish.runs.pins import check_pin, pinned_commit

_HUB_NAME = re.compile(r"[\w][\w.-]*(/[\w][\w.-]*)?")
LICENCE_FILES = ("LICENSE*", "LICENCE*", "NOTICE*", "USE_POLICY*")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "README.md", "licences/*", *LICENCE_FILES]


def local_folder(name_or_path: str | Path, *, any_runtime: bool = False) -> Path:
    """A model's folder: itself, a run's release, or a download from the Hub. A run gets the one that it pinned."""
    folder = _folder(name_or_path)
    if not any_runtime and (runtime := runtime_of(folder)):
        raise InputError(
            f"{name_or_path} is {RUNTIME_NAMES[runtime]} release, which can be run, but neither trained nor converted. "
            "Name what it was made from."
        )
    return folder


def _folder(name_or_path: str | Path) -> Path:
    path = Path(name_or_path).expanduser()
    if is_run(path):
        if not (path / "release").is_dir():
            raise InputError(f"The run {path} has no release yet. Finish it with: burnish resume {path}")
        return check_pin(name_or_path, path / "release")
    if path.is_dir():
        if not ((path / "config.json").is_file() or ((path / "burnish.json").is_file() and runtime_of(path))):
            raise InputError(f"{path} has no config.json. Name a run, a release, or a folder from save_pretrained().")
        return check_pin(name_or_path, path)
    if path.exists():
        raise InputError(f"{path} is a file. Name a run, a model's folder, or a model on the Hugging Face Hub.")
    is_local = isinstance(name_or_path, Path) or (len(path.parts) > 1 and path.parent.is_dir())
    if is_local or not _HUB_NAME.fullmatch(str(name_or_path)):
        raise InputError(f"There is no run or model at {path}. Check the path.")
    snapshot = _from_hub(str(name_or_path), pinned_commit(str(name_or_path)))
    return check_pin(name_or_path, snapshot, commit=snapshot.name)


@cache
def _from_hub(name: str, commit: str | None) -> Path:
    """The network is used only for what the cache lacks."""
    from huggingface_hub import snapshot_download

    cached, download = None, partial(snapshot_download, name, revision=commit)
    with suppress(OSError, ValueError):
        cached = Path(download(local_files_only=True, allow_patterns=["config.json"]))
    if cached and _is_whole(cached):
        return cached
    say(f"Fetching {name} from the Hugging Face Hub")
    try:
        for weights in (["model*.safetensors"], ["pytorch_model*.bin"], ["*.onnx", "*.onnx.data", "model.bin"]):
            with nullcontext() if can_draw() else quiet_transformers():  # the client would draw bars into a log
                found = download(allow_patterns=[*_SMALL_FILES, *weights], ignore_patterns=["*/*/*/*"])
            if _has_weights(Path(found)):
                return Path(found)
    except Exception as error:  # the client raises its transport's own errors, which differ by version
        if cached and _has_weights(cached):
            return cached
        raise _explained(name, error) from error
    raise InputError(f"{name} has no PyTorch weights. Name a model that transformers can load.")


def _explained(name: str, error: Exception) -> BurnishError:
    from huggingface_hub import constants, errors

    # Where an earlier try left a few files, the client blames those, and gives the real reason as the cause.
    reasons = [reason for reason in (error, error.__cause__) if reason]
    if any(isinstance(reason, errors.GatedRepoError) for reason in reasons):
        return InputError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then log in with: hf auth login"
        )
    if any(isinstance(reason, errors.RepositoryNotFoundError | errors.HFValidationError) for reason in reasons):
        return InputError(
            f'"{name}" is neither a folder here nor a model on the Hugging Face Hub. '
            "Check the name; for a private model, log in with: hf auth login"
        )
    if constants.HF_HUB_OFFLINE:
        problem = "HF_HUB_OFFLINE forbids a download. Unset it"
    else:
        reason = str(reasons[-1]).strip().partition("\n")[0] or type(reasons[-1]).__name__
        problem = f"could not be downloaded ({reason}). Check the name and the network"
    return MachineError(
        f"{name} is not cached, and {problem}, or fetch it on another machine "
        f"(hf download {name} --local-dir FOLDER) and name that folder."
    )


def _has_weights(folder: Path) -> bool:
    return has_torch_weights(folder) or runtime_of(folder) is not None


def _is_whole(folder: Path) -> bool:
    """Another program may have fetched the weights alone, without the card and the processor."""
    return (folder / "config.json").is_file() and (folder / "README.md").is_file() and _has_weights(folder)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hold back transformers' bars and load reports; what matters in them is checked here and raised."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def load_strictly(model_class: Any, name_or_path: str | Path, *, may_lack: str = "", **options: Any) -> Any:
    """In fp32 and eval mode, with no code from the folder. Only tensors that start with `may_lack` may be absent."""
    folder = local_folder(name_or_path)
    options = {"dtype": torch.float32, "trust_remote_code": False, "use_kernels": False, **options}
    try:
        with quiet_transformers():
            model, loaded = model_class.from_pretrained(folder, output_loading_info=True, **options)
    except MemoryError:
        raise
    except Exception as error:  # a damaged folder surfaces as any of a dozen types
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot load the model {name_or_path}: {reason} Check that its folder is whole.") from error
    missing = sorted(key for key in loaded["missing_keys"] if not (may_lack and key.startswith(may_lack)))
    if missing:
        raise InputError(
            f"{name_or_path} lacks {len(missing)} tensors that {type(model).__name__} needs, such as "
            f"{', '.join(missing[:3])}. They would be left random: name a whole model."
        )
    return model.eval()


def card_metadata(folder: Path) -> dict[str, Any]:
    from huggingface_hub import metadata_load

    try:
        return dict(metadata_load(folder / "README.md") or {})
    except Exception:  # an absent or malformed card only means that nothing is known
        return {}


def fetch_licence_files(name: str, folder: Path) -> None:
    """Into a Hub model's `folder`, which another program may have fetched without them. Offline it stays as it is."""
    from huggingface_hub import snapshot_download

    with suppress(Exception), quiet_transformers():
        snapshot_download(name, revision=folder.name, allow_patterns=list(LICENCE_FILES))
