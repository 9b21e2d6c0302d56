"""Defaults, then the preset, then the user's file, then flags, into one checked `Settings`."""

import difflib
from collections.abc import Iterator, Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from burnish.config.recipes import RECIPES, presets_folder
from burnish.config.shared import Formerly, Settings
from burnish.config.yaml_file import list_from, read_yaml
from burnish.errors import InputError
from burnish.files import flatten

_LEFT_TO_BURNISH = {"auto", "none", "null"}

ModelT = TypeVar("ModelT", bound=BaseModel)
Layer = tuple[str, Mapping[str, Any]]
"""Where some settings come from, in words, and their values."""


def settings_class(recipe: str) -> type[Settings]:
    if recipe not in RECIPES:
        raise InputError(f'There is no recipe "{recipe}". Choose one of: {", ".join(RECIPES)}.')
    found: type[Settings] = resolve_name(RECIPES[recipe].settings_class)
    return found


def presets(recipe: str) -> dict[str, str]:
    """Each preset's name and purpose, which is its file's first line."""
    files = sorted(presets_folder(recipe).glob("*.yaml"))
    return {file.stem: file.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ") for file in files}


def resolve(
    recipe: str,
    preset: str | None = None,
    config_file: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Settings:
    schema = settings_class(recipe)
    layers = user_layers(config_file, overrides)
    preset = preset or last_value(layers, "preset") or RECIPES[recipe].default_preset
    if preset not in presets(recipe):
        raise InputError(f'The {recipe} recipe has no preset "{preset}". Choose one of: {", ".join(presets(recipe))}.')
    preset_layer = (f"the preset {preset}", read_yaml(presets_folder(recipe) / f"{preset}.yaml"))
    return build(schema, [preset_layer, *layers, ("", {"recipe": recipe, "preset": preset})])


def stored_layers(config: Mapping[str, Any], source: str) -> list[Layer]:
    """A run's settings. Those that were added since it was made keep the behaviour of its time."""
    known = fields(settings_class(config["recipe"]))
    former = {key: mark.value for key, field in known for mark in field.metadata if isinstance(mark, Formerly)}
    return [("", former), (source, {key: value for key, value in config.items() if key != "format"})]


def user_layers(config_file: str | Path | None, overrides: Mapping[str, Any] | None) -> list[Layer]:
    from_file = read_yaml(Path(config_file)) if config_file else {}
    from_file.pop("format", None)  # so that a run's own config.yaml can start another run
    return [(str(config_file), from_file), ("", overrides or {})]


def last_value(layers: list[Layer], key: str) -> Any:
    values = [flatten(values).get(key) for _, values in layers]
    return next((value for value in reversed(values) if value is not None), None)


def only(layers: list[Layer], *prefixes: str) -> list[Layer]:
    return [
        (source, {key: value for key, value in flatten(values).items() if key.startswith(prefixes)})
        for source, values in layers
    ]


def build(schema: type[ModelT], layers: list[Layer]) -> ModelT:
    """Merge the layers over the defaults. Every fault is reported at once, each with the file that it came from."""
    known = dict(fields(schema))
    values = {key: default for key, default in defaults(schema).items() if not known[key].is_required()}
    sources: dict[str, str] = {}
    faults = []
    for source, given in layers:
        for spelled, value in flatten(given).items():
            key = spelled.replace("-", "_")
            sources[key] = f"{source}: " if source else ""
            if key in known:
                values[key] = _typed(value, known[key])
            elif not (value is None and any(name.startswith(f"{key}.") for name in known)):  # an empty section
                faults.append(f'{sources[key]}there is no setting "{spelled}". {_suggestion(key, list(known))}')
    try:
        built = schema.model_validate(_nested(values))
    except ValidationError as error:
        for fault in error.errors():
            place = ".".join(map(str, fault["loc"]))
            key = next((name for name in known if f"{place}.".startswith(f"{name}.")), "")
            problem = fault["msg"].removeprefix("Value error, ")
            faults.append(f"{sources.get(key, '')}{key} is {values.get(key)!r}: {problem}." if key else problem)
    if faults:
        raise InputError("\n".join(dict.fromkeys(faults)))
    return built


def fields(schema: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting, by its dotted name."""
    for name, field in schema.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from fields(field.annotation, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", field


def described(settings: Settings) -> dict[str, dict[str, Any]]:
    """Each setting that has a `--SECTION.KEY` flag, with its value, its meaning and any words to choose from."""
    values = flatten(settings.model_dump(mode="json"))
    return {
        name: {
            "value": values[name],
            "meaning": " ".join((field.description or "").split()),
            "choices": _choices(field.annotation),
        }
        for name, field in fields(type(settings))
        if "." in name
    }


def _choices(annotation: Any) -> list[Any]:
    """The words that a setting takes."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def defaults(schema: type[BaseModel]) -> dict[str, Any]:
    return flatten(schema.model_construct().model_dump())


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree


def _typed(value: Any, field: FieldInfo) -> Any:
    """Flags are all text. Pydantic reads numbers and booleans from it; lists and "no value" are read here."""
    if isinstance(value, Path):
        return str(value)
    kinds = get_args(field.annotation) or (field.annotation,)
    if not isinstance(value, str) or str in kinds or value in kinds:
        return value
    if value.lower() in _LEFT_TO_BURNISH and type(None) in kinds:
        return None
    if "tuple" in str(field.annotation) or "list" in str(field.annotation):
        return list_from(value)
    return value


def _suggestion(key: str, known: list[str]) -> str:
    inside = [name for name in known if name.startswith(f"{key}.")]
    if inside:
        return f"It is a section, with: {', '.join(inside)}."
    same_name = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    nearest = same_name or difflib.get_close_matches(key, known, n=1, cutoff=0.5)
    hint = f"Did you mean {' or '.join(nearest)}? " if nearest else ""
    return f"{hint}`burnish presets --settings` lists them all."
