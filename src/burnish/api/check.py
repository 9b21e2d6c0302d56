"""`burnish.check`: what `train` would say of some data, without training and without torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from burnish.api.request import shared_settings
from burnish.config.resolve import user_layers
from burnish.readers import CheckedData, DataReport, check_data


def check(
    data: str | Path,
    *,
    val: str | Path | None = None,
    test: str | Path | None = None,
    config: str | Path | None = None,
    seed: int | None = None,
    strict: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> DataReport:
    """Read and check the data as `train` does. `train` would refuse it exactly if the report has `refusals`.

    `config` is a YAML file and `settings` holds dotted overrides, such as {"data.input_column": "mr"}; only the seed
    and the `data` section matter here. Data that cannot be read at all raises a `BurnishError`.
    """
    return read_and_check(data, val, test, config, seed, strict, settings).report


def read_and_check(
    data: str | Path,
    val: str | Path | None,
    test: str | Path | None,
    config: str | Path | None,
    seed: int | None,
    strict: bool,
    settings: Mapping[str, Any] | None,
) -> CheckedData:
    named = {"data.path": data, "data.val": val, "data.test": test, "seed": seed, "data.strict": strict or None}
    given = {key: value for key, value in named.items() if value is not None}
    chosen = shared_settings([*user_layers(config, settings), ("", given)])
    return check_data(chosen.data, chosen.seed)
