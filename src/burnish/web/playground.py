"""A finished run's model and images, each loaded when first needed."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from PIL import Image

from burnish.config.recipes import RECIPES
from burnish.config.shared import DataSettings
from burnish.errors import InputError
from burnish.readers import CheckedData, check_data
from burnish.runs import Run

Value = TypeVar("Value")

_ROUTES = {"search": "search", "neighbours": "embed", "caption": "caption", "ask": "ask", "generate": "generate"}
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
                name, text = row.name or row.image, row.caption or row.label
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
        return [route for route, ability in _ROUTES.items() if ability in has]

    def prepare(self) -> None:
        if "neighbours" in self.abilities():
            self.index()

    def search(self, query: str, top: int) -> list[tuple[GalleryImage, float]]:
        # Not the model's own `search`, which would take a query that names a file for that file.
        vector = self.call("embed_texts", [query])[0]
        return self.index().nearest(vector, top)

    def neighbours(self, image: Image.Image, top: int) -> list[tuple[GalleryImage, float]]:
        vector = self._image_vectors([image])[0]
        return self.index().nearest(vector, top)

    def call(self, method: str, *arguments: Any) -> Any:
        model = self._model()
        with self._using_model:
            return getattr(model, method)(*arguments)

    def _image_vectors(self, images: list[Any]) -> np.ndarray:
        """`image_vectors`, where a model has it, is `embed` through the feature cache."""
        method = "image_vectors" if hasattr(self._model(), "image_vectors") else "embed"
        return np.asarray(self.call(method, images), dtype=np.float32)

    def _load(self) -> Any:
        from burnish.inference import load  # with torch, which watching a run has no need of

        return load(self._run.path, device=self._options.device, precision=self._options.precision)

    def _read_gallery(self) -> SearchGallery:
        config, other = self._run.config, self._options.data
        settings = DataSettings(path=other) if other else DataSettings(**config["data"])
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
