"""Filling templates. Whatever is put into one is escaped, so that users' text stays text."""

from functools import cache
from importlib.resources import files
from pathlib import PurePath
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from burnish import __version__
from burnish.console import format_seconds
from burnish.report import differences
from burnish.report.charts import estimates_axis
from burnish.report.wording import MEANINGS, clipped, number, valid_text


def render(template: str, package: str = "burnish.report", /, **context: Any) -> str:
    """Another package's templates may use the report's."""
    return valid_text(_environment(package).get_template(template).render(context))


@cache
def style_sheet() -> str:
    return (files("burnish.report") / "templates" / "style.css").read_text(encoding="utf-8")


@cache
def _environment(package: str) -> Environment:
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader("burnish.report")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=number, clipped=clipped, duration=format_seconds, file_name=lambda path: PurePath(str(path)).name
    )
    environment.globals.update(
        version=__version__,
        style_sheet=style_sheet,
        meanings=MEANINGS,
        estimates_axis=estimates_axis,
        marked=differences.marked,
        nearest_reference=differences.nearest_reference,
    )
    return environment
