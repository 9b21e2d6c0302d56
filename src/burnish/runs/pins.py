"""The models that a run starts from, each pinned by its Hub commit or by the hashes of its files.

The loaders report each model that they open, so a recipe needs no code for this.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from burnish import files
from burnish.errors import InputError
from burnish.runs.run import Run

_DECIDE_OUTPUTS = (
    *("*.safetensors", "*config.json", "1_Pooling/config.json"),
    *("tokenizer.json", "vocab.*", "merges.txt", "*.model", "*.spm", "special_tokens_map.json", "added_tokens.json"),
)


class Pins:
    def __init__(self, run: Run) -> None:
        self._path = run.path / "pins.json"
        self.were_stored = self._path.is_file()
        """Not so in a new run, nor in one from before burnish pinned models."""
        self.models: dict[str, dict[str, Any]] = files.read_json(self._path) if self.were_stored else {}
        self._checked: set[Path] = set()
        self._takes_more = False

    def follow(self, before: Mapping[str, Any], now: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
        """Hold a model that these settings now name to the pin of the one that they named. Returns those settings."""
        moved = [key for key in keys if before.get(key) in self.models and now.get(key) not in (None, before[key])]
        self.models |= {now[key]: {"sha256": self.models[before[key]]["sha256"]} for key in moved}
        return moved

    @contextmanager
    def in_force(self) -> Iterator[None]:
        token = _in_force.set(self)
        try:
            yield
        finally:
            _in_force.reset(token)

    @contextmanager
    def taking_more(self) -> Iterator[None]:
        """Pin each further model as it is opened."""
        self._takes_more = True
        try:
            yield
        finally:
            self._takes_more = False

    def save(self) -> None:
        files.write_json(self._path, self.models)

    def check(self, name: str, place: Path, commit: str | None) -> None:
        pin = self.models.get(name)
        if pin is None and self._takes_more and place not in self._checked:
            self.models[name] = {"sha256": _hashes(place)} | ({"commit": commit} if commit else {})
        elif pin is not None and place not in self._checked and (commit is None or commit != pin.get("commit")):
            found, pinned = _hashes(place), pin["sha256"]
            if changed := sorted(file for file in {*found, *pinned} if found.get(file) != pinned.get(file)):
                raise InputError(
                    f"{name} is not the model that {self._path.parent} started from: {', '.join(changed[:3])} changed. "
                    "Put that model back, or name its new place when you resume, or start a new run in another folder."
                )
        elif pin is None:
            return
        self._checked.add(place)


_in_force: ContextVar[Pins | None] = ContextVar("pins", default=None)


def pinned_commit(name: str) -> str | None:
    pins = _in_force.get()
    return pins.models.get(name, {}).get("commit") if pins else None


def check_pin(name: str | Path, place: Path, commit: str | None = None) -> Path:
    """`place` is the file or the folder that `name` stands for. Outside a run's work, nothing is checked."""
    if pins := _in_force.get():
        pins.check(str(name), place, commit)
    return place


def _hashes(place: Path) -> dict[str, str]:
    """Of the files that decide a model's outputs. A card, a licence or an optimizer's state may come and go."""
    if place.is_file():
        found = {"the file": place}
    else:
        is_checkpoint, has_safetensors = not (place / "config.json").is_file(), any(place.glob("*.safetensors"))
        patterns: tuple[str, ...] = ("model.*", "model/*", "*.distcp", ".metadata") if is_checkpoint else ()
        patterns += _DECIDE_OUTPUTS + (() if has_safetensors else ("pytorch_model*.bin",))
        paths = (path for pattern in patterns for path in place.glob(pattern) if path.name != "training.safetensors")
        found = {path.relative_to(place).as_posix(): path for path in paths if path.is_file()}
    try:
        return {name: files.sha256(found[name]) for name in sorted(found)}
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
