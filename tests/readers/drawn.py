"""Small files for the readers' tests."""

import csv
import io
import json
import random

from PIL import Image

from burnish.config.shared import DataSettings
from burnish.readers import check_data, read_records


def picture(seed, size=(24, 20)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def save_picture(path, seed, size=(24, 20), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture(seed, size).save(path, **options)
    return path


def save(path, content, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return path


def as_csv(rows, **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **options}).writerows(rows)
    return text.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def rows_of(path, **settings):
    return [record.as_json() for record in read_records(path, DataSettings(**settings))]


def checked(path, seed=0, **settings):
    named = {name: str(value) if name in ("val", "test") else value for name, value in settings.items()}
    return check_data(DataSettings(path=str(path), **named), seed)


def warnings_of(data):
    return "\n".join(data.report.warnings)
