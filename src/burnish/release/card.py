"""The model card. It names none of the user's paths, and holds none of their data."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from burnish import __version__
from burnish.models.pretrained import licence_of
from burnish.release.package import Card
from burnish.release.parity import Verification
from burnish.runs.config_file import as_yaml
from burnish.runs.pins import pinned_commit
from burnish.runs.verdict import Verdict, interval_text

_VERIFICATION = re.compile(r"(## Verification\n.*?```text\n).*?```", re.DOTALL)
_MARKDOWN = re.compile(r"[\\`*_\[\]|#!~]")


@dataclass
class Facts:
    """What a training run adds to the card."""

    data_sizes: dict[str, str]
    settings: dict[str, Any]
    summary: dict[str, Any]


def render_card(card: Card, facts: Facts | None, verification: Verification) -> str:
    bases = [
        {
            "name": _public_name(name),
            "on_hub": not _is_path(name),
            "commit": pinned_commit(name),
            "licence": licence_of(name),
        }
        for name in dict.fromkeys(card.base_models)
    ]
    environment = Environment(
        loader=PackageLoader("burnish.release", "."), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(plain=_plain, interval=interval_text)
    return environment.get_template("card.md.jinja").render(
        front_matter=as_yaml(_front_matter(card, bases, facts)).strip(),
        card=card,
        bases=bases,
        facts=facts,
        verdict=Verdict(facts.summary) if facts else None,
        settings=as_yaml(_without_paths(facts.settings)).strip() if facts else "",
        verification=verification,
        version=__version__,
    )


def with_verification(card: str, verification: Verification) -> str:
    block = "\n".join(verification.lines())
    return _VERIFICATION.sub(lambda found: f"{found[1]}{block}\n```", card, count=1)


def _front_matter(card: Card, bases: list[dict[str, Any]], facts: Facts | None) -> dict[str, Any]:
    front: dict[str, Any] = {
        "library_name": card.library,
        "pipeline_tag": card.pipeline_tag,
        "tags": ["burnish", *card.tags],
    }
    if on_hub := [base["name"] for base in bases if base["on_hub"]]:
        front["base_model"] = on_hub
    # A licence is carried over only where the base models state one and agree.
    licences = {base["licence"] for base in bases}
    if len(licences) == 1 and (licence := licences.pop()):
        is_hub_id = re.fullmatch(r"apache-2\.0|mit|bsd(-\d-clause)?|cc0-1\.0|cc-by[a-z-]*-\d\.\d", licence)
        front.update({"license": licence} if is_hub_id else {"license": "other", "license_name": licence})
    if facts:
        result = {
            "task": {"type": card.pipeline_tag},
            "dataset": {"type": "private", "name": f"the owner's {facts.summary['measured_on']} data"},
            "metrics": [{"type": name, "value": round(value, 2)} for name, value in facts.summary["after"].items()],
        }
        front["model-index"] = [{"name": f"burnish-{facts.summary['recipe']}", "results": [result]}]
    return front


def _public_name(name: str) -> str:
    return Path(name).name if _is_path(name) else name


def _is_path(name: str) -> bool:
    return Path(name).is_absolute() or Path(name).exists()


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items() if item is not None}
    return _public_name(value) if isinstance(value, str) and Path(value).is_absolute() else value


def _plain(text: Any) -> str:
    """Text that stays text in Markdown."""
    line = " ".join(str(text).split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _MARKDOWN.sub(r"\\\g<0>", line)
