"""Six numbered images with captions, and which of them some records show."""

from burnish.readers import open_image
from tests.readers.drawn import as_csv, picture, save_picture

NUMBERS = range(6)
SEED_OF = {picture(n).tobytes(): n for n in NUMBERS}


def captions(n):
    return [f'A "red" dog, number {n} .', f"Un café {n}"]


def images(folder, numbers=NUMBERS):
    for n in numbers:
        save_picture(folder / f"{n}.png", n)


def table(numbers, spell="{}.png"):
    return as_csv([("image", "caption"), *((spell.format(n), text) for n in numbers for text in captions(n))])


def seen(records, role="caption"):
    return sorted((SEED_OF[open_image(record.image).tobytes()], getattr(record, role)) for record in records)


def expected(numbers):
    return sorted((n, text) for n in numbers for text in captions(n))


def labelled_rows(numbers, *more):
    return [(f"{n}.png", "ab"[n % 2], *more) for n in numbers]
