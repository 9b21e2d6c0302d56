"""Captions mixed in with questions, so that a model that learns to answer can still search."""

from dataclasses import replace
from pathlib import Path

from burnish.config.shared import DataSettings
from burnish.config.vljepa import VLJepaSettings
from burnish.console import say
from burnish.errors import InputError
from burnish.readers import CheckedData, check_data


def with_captions(data: CheckedData, settings: VLJepaSettings) -> CheckedData:
    path = settings.questions.captions
    if path is None:
        return data
    if data.kind != "questions":
        raise InputError(
            "questions.captions adds captions to data with questions, and this data has none. Leave it out."
        )
    options = settings.data.model_dump(include={"max_bad_share", "strict"})
    captions = check_data(DataSettings(path=str(Path(path).expanduser()), **options), settings.seed)
    if captions.report.refusals or captions.kind != "captions":
        raise InputError(
            "\n".join([f"questions.captions needs images with captions: {path}", *captions.report.lines()])
        )
    held_out = {data.digests[str(record.image)] for record in (*data.val, *data.test)}
    usable = [record for record in captions.train if captions.digests[str(record.image)] not in held_out]
    say(f"Mixing in {len(usable):,} captions from {path}")
    return replace(
        data,
        train=[*data.train, *usable],
        digests={**data.digests, **captions.digests},
        fingerprint={**data.fingerprint, **{f"captions {name}": value for name, value in captions.fingerprint.items()}},
    )
