"""A source, ready to publish in one format."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from burnish.release.package import Package
from burnish.release.vit.cards import vit_card
from burnish.release.vit.formats import WRITERS
from burnish.release.vit.reference import reference_outputs
from burnish.release.vit.source import Source


def vit_package(source: Source, format_name: str, about: str = "", tags: Sequence[str] = ()) -> Package:
    """`about` is added to the card's summary, and `tags` to its tags."""
    patch, (height, width) = source.architecture.patch_size, source.preprocessing.size
    options: dict[str, Any] = {"size": [height, width], "patch_size": patch}
    if format_name == "transformers":  # the others serve one size
        options["other_size"] = [patch * max(1, height // patch // 2), patch * max(1, width // patch - 1)]
    card = vit_card(source, format_name)
    card.summary, card.tags = f"{card.summary} {about}".strip(), [*tags, *card.tags]
    return Package(
        runner=f"vit_{format_name}",
        write=partial(WRITERS[format_name], source),
        reference=partial(reference_outputs, source, by_pillow=format_name == "timm"),
        card=card,
        options=options,
        reference_name=source.original_name,
        assumptions=source.assumptions,
        source=source.as_record(),
    )
