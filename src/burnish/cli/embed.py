import argparse
from pathlib import Path

from burnish.cli.models import add_images, add_model, load_able
from burnish.cli.output import show, show_json
from burnish.files import staged_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_images(parser)
    parser.add_argument("--out", required=True, metavar="FILE.npz", help="gets the arrays `paths` and `embeddings`")
    parser.add_argument("--view", choices=("cls", "cls_mean"), default="cls", help="for a backbone (default: cls)")


def run(args: argparse.Namespace) -> int:
    import numpy as np

    from burnish.inference.images import listed

    names, images = listed(args.data)
    # Opened first, so that a folder that cannot be written is found before the work.
    with staged_file(Path(args.out)) as aside, open(aside, "wb") as file:
        embeddings = load_able(args, "embed").embed(images, view=args.view)
        np.savez(file, paths=np.array(names), embeddings=embeddings)
    if args.json:
        show_json({"path": args.out, "images": len(names), "width": embeddings.shape[1]})
    else:
        show(f"Wrote {len(names):,} vectors of {embeddings.shape[1]} values to {args.out}")
    return 0
