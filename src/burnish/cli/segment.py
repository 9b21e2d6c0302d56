"""`segment`."""

import argparse
import os
from collections import Counter
from pathlib import Path, PurePath

from burnish.cli.arguments import add_images, add_model, load_able
from burnish.cli.output import show, show_json
from burnish.errors import InputError
from burnish.outputs import output_folder

_OVERLAYS = "overlays"


def segment_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_images(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="gets a PNG mask for each image, under its stem")
    parser.add_argument("--overlay", action="store_true", help="also draw each mask over its image, in DIR/overlays")


def run_segment(args: argparse.Namespace) -> int:
    from burnish.inference.listing import listed
    from burnish.readers.run_columns import with_run_columns

    names, images = listed(args.data, with_run_columns(args.model))
    stems = _stems(names)
    masks, overlays = [f"{stem}.png" for stem in stems], [f"{_OVERLAYS}/{stem}.jpg" for stem in stems]
    results = []
    with output_folder(args.out, masks + overlays * args.overlay, map(str, images)) as aside:
        for name, mask, overlay, found in zip(names, masks, overlays, load_able(args, "segment").segment(images)):
            found.mask.save(aside / mask)
            results.append({"path": name, "mask": str(Path(args.out, mask)), "areas": found.areas})
            if args.overlay:
                found.overlay.save(aside / overlay, quality=90)
                results[-1]["overlay"] = str(Path(args.out, overlay))
    for result in results:
        if args.json:
            show_json(result)
        else:
            show(f"{result['path']}\t{result['mask']}")
    return 0


def _stems(names: list[str]) -> list[str]:
    """Where images in different folders share a stem, all masks keep their images' folders."""
    from burnish.readers.names import is_image_name

    # An image inside a table may have no name but its row's, as in "val.parquet, row 2".
    bare = (os.path.splitext(name)[0] if is_image_name(name) else name.replace(", row ", "-row-") for name in names)
    paths = [PurePath(os.path.abspath(name)) for name in bare]
    root = os.path.commonpath([path.parent for path in paths])
    for stems in ([path.name for path in paths], [path.relative_to(root).as_posix() for path in paths]):
        counts = Counter(map(str.casefold, stems))
        if len(counts) == len(stems):
            return stems
    first, second, *_ = (name for name, stem in zip(names, stems) if stem.casefold() == counts.most_common(1)[0][0])
    raise InputError(f"{first} and {second} would get the same mask file. Rename one of them.")
