"""A run's config.yaml. It is YAML 1.1, which every reader of YAML understands."""

import io
import re
import sys
import warnings
from pathlib import Path
from typing import Any

from burnish import files
from burnish.errors import InputError

with warnings.catch_warnings():  # it adds warning filters as it is imported
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError
    from ruamel.yaml.resolver import VersionedResolver

_NOT_TEXT = re.compile(r"|null|true|false|-?(0|[1-9][0-9]*)|-?[0-9]+\.[0-9]+(e[-+][0-9]+)?")


class _AsWritten(VersionedResolver):
    """Stored files may hold texts such as `1e3`, `09` and `y` without quotes. No number is ever written that way."""

    def resolve(self, kind: Any, value: str | None, implicit: Any) -> Any:
        if value is None or _NOT_TEXT.fullmatch(value):
            return super().resolve(kind, value, implicit)
        return self.DEFAULT_SCALAR_TAG


def as_yaml(value: Any) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.version, yaml.default_flow_style, yaml.width = (1, 1), False, sys.maxsize
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(files.plain_json(value), text)
    return text.getvalue().removeprefix("%YAML 1.1\n---").lstrip()


def read_config(path: Path) -> dict[str, Any]:
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver = _AsWritten
    try:
        config = yaml.load(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (YAMLError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} holds no settings. Restore it from a copy.")
    return config
