"""The models that a release was made from: their names, their licences, and copies of those licences."""

import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from burnish.errors import BurnishError
from burnish.files import read_json
from burnish.models.pretrained import LICENCE_FILES, card_metadata, fetch_licence_files, local_folder
from burnish.runs.pins import pinned_commit

LICENCES = "licences"
_APACHE = Path(__file__).with_name("apache-2.0.txt")
# The Hub refuses a card with any other id.
_HUB_ID = re.compile(
    r"apache-2\.0|mit|isc|zlib|bsd(-[23]-clause(-clear)?)?|(bsl|epl|mpl|osl|ecl|afl|artistic|eupl)-\d\.\d|unlicense"
    r"|[al]?gpl(-\d\.\d)?|gfdl|wtfpl|ms-pl|ncsa|postgresql|ofl-1\.1|odbl|odc-by|pddl|c-uda|cdla-(sharing|permissive)-\d\.0"
    r"|cc|cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-\d\.\d|gemma|llama[234](\.\d)?|apple-(ascl|amlr)|intel-research|unknown|other"
    r"|openrail(\+\+)?|(creativeml|bigscience|bigcode)-openrail-m|bigscience-bloom-rail-1\.0|deepfloyd-if-license"
    r"|fair-noncommercial-research-license"
)


class Base(BaseModel):
    name: str
    """A local one has its last part only."""
    on_hub: bool
    commit: str | None = None
    licences: list[str] = []
    licence_name: str | None = None
    licence_link: str | None = None
    copies: list[str] = []
    """Its licence and notice files, within the release."""

    @property
    def licence(self) -> str:
        return self.licence_name or ", ".join(self.licences)


def carry_over(names: Iterable[str], folder: Path) -> list[Base]:
    """Copy each model's licence into `folder`. One of burnish's own releases stands for what it was made from."""
    bases = {base.name: base for name in dict.fromkeys(names) for base in _bases(name, folder)}
    if any(folder.rglob("*.py")) or any("apache-2.0" in base.licences for base in bases.values()):
        _copy(_APACHE, folder, f"{LICENCES}/{_APACHE.name}")
    return list(bases.values())


def hub_metadata(bases: list[Base], relation: str) -> dict[str, Any]:
    front: dict[str, Any] = {}
    if on_hub := [base.name for base in bases if base.on_hub]:
        front |= {"base_model": on_hub, "base_model_relation": relation}
    if not bases or not all(base.licences for base in bases):
        return front  # naming the others' licence would say more than is known
    ids = list(dict.fromkeys(each if _HUB_ID.fullmatch(each) else "other" for base in bases for each in base.licences))
    front["license"] = ids[0] if len(ids) == 1 else ids
    if "other" in ids:
        own = next(base for base in bases if any(e == "other" or not _HUB_ID.fullmatch(e) for e in base.licences))
        front["license_name"] = re.sub(r"[^a-z0-9.]+", "-", own.licence.lower()).strip("-") or "other"
        if link := own.copies[0] if own.copies else own.licence_link:
            front["license_link"] = link
    return front


def public_name(name: str) -> str:
    return Path(name).name if _is_path(name) else name


def _bases(name: str, out: Path) -> list[Base]:
    base = Base(name=public_name(name), on_hub=not _is_path(name), commit=pinned_commit(name))
    try:
        source = local_folder(name, any_runtime=True)
    except BurnishError:  # a bare file, or a model that has gone
        return [base]
    card, inherited = card_metadata(source), _of_a_release(source, out)
    if inherited is not None and not base.on_hub:
        return inherited
    stated, link = card.get("license") or [], str(card.get("license_link") or "")
    base.licences = [str(each) for each in (stated if isinstance(stated, list) else [stated])]
    base.licence_name = str(card["license_name"]) if card.get("license_name") else None
    base.licence_link = link if link.startswith("https://") else None
    if base.on_hub and not {*base.licences} <= {"apache-2.0"} and not any(source.glob("LICEN[CS]E*")):
        fetch_licence_files(name, source)
    place = re.sub(r"[^\w.-]+", "--", base.name).strip(".") or "model"
    for path in sorted({path for pattern in LICENCE_FILES for path in source.glob(pattern) if path.is_file()}):
        base.copies.append(_copy(path, out, f"{LICENCES}/{place}/{path.name}"))
    return [base, *(inherited or [])]


def _of_a_release(source: Path, out: Path) -> list[Base] | None:
    """None for any other folder. An older manifest names no bases, and its card does."""
    with suppress(BurnishError, ValueError, TypeError, AttributeError):
        if (stored := read_json(source / "burnish.json").get("bases")) is None:
            return _of_an_older_release(card_metadata(source), out)
        bases, there = list(map(Base.model_validate, stored)), set(filter(Path.is_file, source.glob(f"{LICENCES}/*/*")))
        for base in bases:
            base.copies = [_copy(source / name, out, name) for name in base.copies if source / name in there]
        return bases
    return None


def _of_an_older_release(card: dict[str, Any], out: Path) -> list[Base] | None:
    """Its card has a licence only where all its bases had the same, so theirs are read again where they are at hand."""
    bases = [base for name in card.get("base_model", []) for base in _bases(name, out)]
    for base in (base for base in bases if not base.licences and card.get("license")):
        base.licences, base.licence_name = [card["license"]], card.get("license_name")
    return bases or None


def _copy(file: Path, folder: Path, name: str) -> str:
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, folder / name)
    return name


def _is_path(name: str) -> bool:
    return Path(name).is_absolute() or Path(name).expanduser().exists()
