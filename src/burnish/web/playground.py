"""The runs that a server shows, and each one's model and images, loaded when first needed."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from PIL import Image

from burnish.config.recipes import RECIPES
from burnish.config.shared import DataSettings
from burnish.errors import InputError
from burnish.files import read_json
from burnish.readers import CheckedData, check_data
from burnish.readers.names import IMAGE_SUFFIXES
from burnish.readers.path_or_text import reads_as_file
from burnish.readers.run_columns import with_run_columns
from burnish.report.wording import valid_text
from burnish.runs import Run, is_run

Value = TypeVar("Value")

_ROUTES = {
    "search": "search",
    "neighbours": "embed",
    "classify": "classify",
    "segment": "segment",
    "caption": "caption",
    "ask": "ask",
    "generate": "generate",
}
"""The ability that each route needs."""


@dataclass(frozen=True, slots=True)
class GalleryImage:
    file: str
    name: str
    digest: str
    """Clients name an image by this, and never by a path."""
    text: str | None
    """Its first caption, or its label."""


class SearchGallery:
    def __init__(self, entries: Sequence[GalleryImage]) -> None:
        self.entries = entries
        self.files = {entry.digest: entry.file for entry in entries}

    @classmethod
    def of(cls, data: CheckedData) -> "SearchGallery":
        entries: dict[str, GalleryImage] = {}
        for row in data.rows:
            if row.image and row.image not in entries:
                name, text = row.name or row.image, row.caption or row.class_name
                entries[row.image] = GalleryImage(row.image, name, data.digests[row.image], text)
        return cls(list(entries.values()))


class VectorIndex:
    """Exact search: one pass over all the vectors. Any number of threads may search at once."""

    def __init__(self, entries: Sequence[GalleryImage], vectors: np.ndarray) -> None:
        self._entries, self._vectors = entries, _unit(vectors)
        self._multiplying = threading.Lock()  # one product takes every core, and several at once only hinder each other

    def nearest(self, query: np.ndarray, top: int) -> list[tuple[GalleryImage, float]]:
        """Best first, each with its cosine."""
        from burnish.metrics.neighbours import nearest  # with torch, which watching a run has no need of

        with self._multiplying:
            cosines, rows = nearest(_unit(query)[None], self._vectors, top, normalise=False)
        return [(self._entries[row], cosine) for row, cosine in zip(rows[0].tolist(), cosines[0].tolist())]


def _unit(vectors: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("...i,...i", vectors, vectors, dtype=np.float32))
    return vectors / np.maximum(lengths, 1e-12)[..., None]


@dataclass(frozen=True)
class Options:
    data: str | None = None
    """Images to search in place of the run's own."""
    device: str = "auto"
    precision: str = "auto"


class _Once(Generic[Value]):
    """Callers that come while the value is being made wait for it. A failure is tried again."""

    def __init__(self, make: Callable[[], Value]) -> None:
        self._make, self._lock = make, threading.Lock()
        self._value: Value | None = None

    def __call__(self) -> Value:
        with self._lock:
            if self._value is None:
                self._value = self._make()
            return self._value


class ReleaseAlone(Run):
    """A release in any format, which is served without a run."""

    @property
    def summary(self) -> dict[str, Any]:
        manifest = read_json(self.path / "burnish.json")
        return {"status": "release", **{key: manifest.get(key) for key in ("recipe", "dtype", "int8")}}

    @property
    def config(self) -> dict[str, Any]:
        return {"seed": 0}


class Playground:
    def __init__(self, run: Run, options: Options) -> None:
        self._run, self._options = run, options
        self._model, self.gallery, self.index = _Once(self._load), _Once(self._read_gallery), _Once(self._build_index)
        self._using_model = threading.Lock()  # tokenizers and caches serve one caller at a time

    def abilities(self) -> list[str]:
        """The routes that the model can answer: its recipe's abilities, less those that it was not trained for."""
        model = self._model()
        has = {ability for ability in RECIPES[model.recipe].abilities if hasattr(model, ability)}
        if not hasattr(model, "embed_texts"):
            has.discard("search")  # the route takes words
        if not hasattr(model, "labels"):
            has.discard("classify")  # the route takes none
        if isinstance(self._run, ReleaseAlone) and not self._options.data:
            has -= {"search", "embed"}  # there are no images to look among
        return [route for route, ability in _ROUTES.items() if ability in has]

    def prepare(self) -> None:
        if "neighbours" in self.abilities():
            self.index()

    def search(self, query: str, top: int) -> list[tuple[GalleryImage, float]]:
        # Not the model's own `search`, which would take a query that names a file for that file.
        # The disk is not asked either, which would tell a client what files there are.
        if reads_as_file(query, IMAGE_SUFFIXES) and query not in self.gallery().files.values():
            raise InputError(f'"{query}" reads as a file\'s name. To search by an image, send the image itself.')
        vector = self.call("embed_texts", [query])[0]
        return self.index().nearest(vector, top)

    def neighbours(self, image: Image.Image, top: int) -> list[tuple[GalleryImage, float]]:
        vector = self._image_vectors([image])[0]
        return self.index().nearest(vector, top)

    def segment(self, image: Image.Image) -> Any:
        model = self._model()
        with self._using_model:  # the model answers lazily, so `call` would let go too early
            (found,) = model.segment([image])
        return found

    def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        model = self._model()
        with self._using_model:
            return getattr(model, method)(*arguments, **options)

    def _image_vectors(self, images: list[Any]) -> np.ndarray:
        """`image_vectors`, where a model has it, is `embed` through the feature cache."""
        method = "image_vectors" if hasattr(self._model(), "image_vectors") else "embed"
        return np.asarray(self.call(method, images), dtype=np.float32)

    def _load(self) -> Any:
        from burnish.api.load import load  # with torch, which watching a run has no need of

        return load(self._run.path, device=self._options.device, precision=self._options.precision)

    def _read_gallery(self) -> SearchGallery:
        config, other = self._run.config, self._options.data
        if not (other or config.get("data")):
            raise InputError("A release has no images of its own. `burnish serve RELEASE --data DATA` names some.")
        settings = with_run_columns(self._run, DataSettings(path=other)) if other else DataSettings(**config["data"])
        try:
            gallery = SearchGallery.of(check_data(settings, config["seed"], split=not other))
        except InputError as error:
            raise InputError(f"{error} `burnish serve RUN --data DATA` names the images to search.") from error
        if not gallery.entries:
            raise InputError(f"{settings.path} holds no image that can be read. Name others with --data.")
        return gallery

    def _build_index(self) -> VectorIndex:
        entries = self.gallery().entries
        return VectorIndex(entries, self._image_vectors([entry.file for entry in entries]))


_DEEPEST = 3
_MODELS_KEPT = 2


class NotFound(InputError):
    pass


class NotAble(InputError):
    """The run has no release yet, or its model cannot do this."""


class Catalogue:
    """Clients name a run, and only a name found here leads to a path."""

    def __init__(self, root: Path, options: Options) -> None:
        self.root, self.options = root.resolve(), options
        self._known: dict[str, Run] = {}
        self._lock = threading.Lock()
        self._playgrounds: Any = lru_cache(_MODELS_KEPT)(lambda kind, path, _version: Playground(kind(path), options))

    def runs(self) -> dict[str, Run]:
        """Looked for afresh, since runs come and go."""
        if is_release(self.root):
            return {valid_text(self.root.name): ReleaseAlone(self.root)}
        paths = list(_runs_in(self.root, _DEEPEST))
        names = [self.root.name] if paths == [self.root] else [path.relative_to(self.root).as_posix() for path in paths]
        self._known = known = {valid_text(name): Run(path) for name, path in zip(names, paths)}
        return known

    def find(self, name: str | None) -> Run:
        """Without a name, the only run."""
        if name is None:
            if len(runs := self.runs()) != 1:
                raise NotFound(f"This server has {len(runs)} runs. Add run=NAME, with a name from /api/runs.")
            return next(iter(runs.values()))
        run = self._known.get(name) or self.runs().get(name)
        if run is None or not (is_run(run.path) or is_release(run.path)):
            raise NotFound("There is no run of that name. /api/runs lists them.")
        return run

    def playground(self, run: Run) -> Playground:
        if not has_release(run):
            raise NotAble("This run has no release, so there is no model to try.")
        version = _manifest(run).stat().st_mtime_ns  # resuming can write a new one
        with self._lock:
            return self._playgrounds(type(run), run.path, version)


def has_release(run: Run) -> bool:
    return _manifest(run).is_file()


def is_release(path: Path) -> bool:
    return (path / "burnish.json").is_file() and not is_run(path)


def _manifest(run: Run) -> Path:
    return run.path / ("burnish.json" if isinstance(run, ReleaseAlone) else "release/config.json")


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    if is_run(folder):
        yield folder
    elif depth:
        with suppress(OSError), os.scandir(folder) as entries:
            for name in sorted(entry.name for entry in entries if entry.is_dir() and not entry.name.startswith(".")):
                yield from _runs_in(folder / name, depth - 1)
