"""Pictures inside the page, and the budget that keeps it small."""

import base64
import io
from typing import Any

from PIL import Image

from burnish.errors import BurnishError
from burnish.readers import open_image

_SIDE = 176
_BUDGET_BYTES = 2_500_000


def data_address(image: Image.Image, kind: str = "png", **options: Any) -> str:
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def patch_picture(view: dict[str, Any]) -> str:
    return data_address(Image.frombytes("RGB", tuple(view["size"]), base64.b64decode(view["rgb"])))


class Thumbnails:
    """One page's. Each use counts against the budget, since each is written out."""

    def __init__(self) -> None:
        self.unreadable: set[str] = set()
        self._made: dict[str, str | None] = {}
        self._left = _BUDGET_BYTES

    def __call__(self, path: str) -> str | None:
        """None for a file that has gone, and once the page is full."""
        if path not in self._made and self._left > 0:
            self._made[path] = self._make(path)
        address = self._made.get(path)
        self._left -= len(address or "")
        return address if self._left >= 0 else None

    def _make(self, path: str) -> str | None:
        try:
            image = open_image(path, _SIDE)
        except BurnishError:
            self.unreadable.add(path)
            return None
        image.thumbnail((_SIDE, _SIDE))
        image.info.clear()  # a report gets passed around, and a photograph's comments need not go with it
        return data_address(image, "jpeg", quality=75)
