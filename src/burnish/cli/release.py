import argparse

from burnish.cli.checkpoint_flags import about_checkpoint, add_checkpoint_flags
from burnish.cli.output import show, show_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a ViT's weights file, folder or Hub name; a run, or one of its checkpoints"
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder for the release")
    formats, dtypes = ("transformers", "timm", "onnx"), ("fp32", "bf16", "fp16")
    parser.add_argument("--format", choices=formats, default=formats[0], help="(default: transformers)")
    parser.add_argument("--dtype", choices=dtypes, default=dtypes[0], help="of the weights (default: fp32)")
    parser.add_argument("--overwrite", action="store_true", help="replace a release that is in DIR")
    parser.add_argument("--push", metavar="REPO", help="upload it to the Hub once verified; a new REPO is private")
    add_checkpoint_flags(parser)


def run(args: argparse.Namespace) -> int:
    from burnish.api.export import export
    from burnish.release.publish import ReleaseFailed

    options = {"format": args.format, "dtype": args.dtype, "overwrite": args.overwrite, "push": args.push}
    try:
        verification = export(args.source, args.out, **options, **about_checkpoint(args))
    except ReleaseFailed as failure:
        if args.json:
            show_json({**failure.verification.as_json(), "path": str(failure.kept_at)})
        raise
    if args.json:
        show_json({**verification.as_json(), "path": args.out})
    else:
        show("\n".join([*verification.lines(), f"The release is in {args.out}"]))
    return 0
