import argparse

from burnish.cli.output import show, show_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("release", metavar="RELEASE", help="a release, or a run")
    parser.add_argument("--atol", type=float, help="one tolerance for every output, in place of the measured ones")
    parser.add_argument("--device", default="cpu", help="where to run the release (default: cpu)")
    parser.add_argument("--trust-remote-code", action="store_true", help="run code that burnish did not ship")


def run(args: argparse.Namespace) -> int:
    from burnish.api.verify import verify

    result = verify(args.release, atol=args.atol, device=args.device, trust_remote_code=args.trust_remote_code)
    if args.json:
        show_json(result.as_json())
    else:
        show("\n".join(result.lines()))
    return 0 if result.passed else 1
