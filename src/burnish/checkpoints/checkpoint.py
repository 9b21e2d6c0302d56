"""One checkpoint: a folder that appears whole or not at all, and that knows when it has been damaged."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from burnish import files
from burnish.checkpoints.encoding import Encoder, decode
from burnish.errors import InputError

FORMAT = 1
_PARTS = ("model", "training")
_FILES = [f"{part}.{suffix}" for part in _PARTS for suffix in ("safetensors", "json")]


class DamagedCheckpoint(InputError):
    """A file of a checkpoint is missing or has changed."""


def read_weights(folder: str | os.PathLike[str]) -> dict[str, Tensor]:
    """The `state_dict()` that a checkpoint holds, with its checksums verified."""
    checkpoint = Checkpoint(Path(folder))
    checkpoint.verify("model")
    return checkpoint.weights()


class Checkpoint:
    """Two parts, "model" and "training". Each is a JSON tree whose tensors are in a safetensors file."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def write(self, weights: Mapping[str, Any], training: Mapping[str, Any]) -> list[str]:
        """Returns the names of any objects that could not be stored."""
        left_out = []
        with files.staged_folder(self.folder) as aside:
            for part, state in zip(_PARTS, (weights, training)):
                encoder = Encoder()
                tree, tensors = aside / f"{part}.json", aside / f"{part}.safetensors"
                with files.writing(self.folder / tree.name):
                    tree.write_text(json.dumps(encoder.encode(state)), encoding="utf-8")
                with files.writing(self.folder / tensors.name):
                    try:
                        save_file(encoder.tensors, tensors, {"format": "pt"})
                    except SafetensorError as error:
                        raise OSError(str(error).rpartition("error: ")[2]) from error
                    tensors.chmod(tree.stat().st_mode)  # safetensors makes its files private, whatever the umask
                left_out += encoder.left_out
            manifest = {"format": FORMAT, "sha256": {name: files.sha256(aside / name) for name in _FILES}}
            (aside / "checksums.json").write_text(json.dumps(manifest, indent=2), encoding="utf-8")
        return left_out

    def verify(self, part: str = "") -> None:
        name = "checksums.json"
        try:
            manifest = json.loads((self.folder / name).read_bytes())
            version, expected = int(manifest["format"]), {file: manifest["sha256"].get(file) for file in _FILES}
        except (FileNotFoundError, NotADirectoryError):
            raise self._damaged(f"{name} is missing") from None
        except OSError as error:
            raise InputError(f"Cannot read {self.folder / name}: {error.strerror}.") from error
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._damaged(f"{name} cannot be read") from None
        if version > FORMAT:
            raise InputError(f"{self.folder} was written by a newer burnish. Upgrade burnish to read it.")
        for name in (name for name in _FILES if name.startswith(part)):
            try:
                if files.sha256(self.folder / name) != expected[name]:
                    raise self._damaged(f"{name} does not match its checksum")
            except FileNotFoundError:
                raise self._damaged(f"{name} is missing") from None
            except OSError as error:
                raise InputError(f"Cannot read {self.folder / name}: {error.strerror}.") from error

    def weights(self) -> dict[str, Tensor]:
        return decode(files.read_json(self.folder / "model.json"), load_file(self.folder / "model.safetensors"))

    def training(self) -> dict[str, Any]:
        # An optimizer adopts these tensors, so they must not stay mapped to a file that is going to be removed.
        tensors = {name: tensor.clone() for name, tensor in load_file(self.folder / "training.safetensors").items()}
        return decode(files.read_json(self.folder / "training.json"), tensors)

    def _damaged(self, fault: str) -> DamagedCheckpoint:
        return DamagedCheckpoint(f"The checkpoint {self.folder} is damaged: {fault}.")
