import argparse

from burnish.cli.checkpoint_flags import about_checkpoint, add_checkpoint_flags
from burnish.cli.output import show, show_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("release", metavar="RELEASE", help="a release, a run or a Hub name")
    parser.add_argument("--against", metavar="CHECKPOINT", help="compare with this ViT, not with the stored outputs")
    parser.add_argument("--atol", type=float, help="one tolerance for every output, in place of the measured ones")
    parser.add_argument("--device", default="cpu", help="where to run the release (default: cpu)")
    parser.add_argument("--trust-remote-code", action="store_true", help="run code that burnish did not ship")
    add_checkpoint_flags(parser)


def run(args: argparse.Namespace) -> int:
    from burnish.api.verify import verify

    options = {"atol": args.atol, "device": args.device, "trust_remote_code": args.trust_remote_code}
    result = verify(args.release, against=args.against, **options, **about_checkpoint(args))
    if args.json:
        show_json(result.as_json())
    else:
        show("\n".join(result.lines()))
    return 0 if result.passed else 1
