"""Captions mixed in with questions, so that a model that learns to answer can still search."""

from dataclasses import replace

from burnish.config.shared import DataSettings
from burnish.console import say
from burnish.errors import InputError
from burnish.readers import CheckedData, Record, check_data
from burnish.recipes.vljepa.settings import VLJepaSettings


def with_captions(data: CheckedData, settings: VLJepaSettings) -> tuple[CheckedData, list[Record]]:
    """The data with the captions to train on, and the captions' own validation split, which shows if search holds."""
    path = settings.questions.captions
    if path is None:
        return data, []
    if data.kind != "questions":
        raise InputError(
            "questions.captions adds captions to data with questions, and this data has none. Leave it out."
        )
    options = settings.data.model_dump(include={"max_bad_share", "strict"})
    captions = check_data(DataSettings(path=path, **options), settings.seed)
    if captions.report.refusals or captions.kind != "captions":
        raise InputError(
            "\n".join([f"questions.captions needs images with captions: {path}", *captions.report.lines()])
        )
    held_out = {data.digests[str(record.image)] for record in (*data.val, *data.test)}
    usable = [record for record in captions.train if captions.digests[str(record.image)] not in held_out]
    say(f"Mixing in {len(usable):,} captions from {path}")
    trained_on = {data.digests[str(record.image)] for record in data.train}
    mixed = replace(
        data,
        train=[*data.train, *usable],
        digests={**data.digests, **captions.digests},
        fingerprint={**data.fingerprint, **{f"captions {name}": value for name, value in captions.fingerprint.items()}},
    )
    return mixed, [record for record in captions.val if captions.digests[str(record.image)] not in trained_on]
