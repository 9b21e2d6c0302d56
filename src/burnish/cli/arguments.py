"""Arguments that several families of commands share."""

import argparse
import csv


def add_machine(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or mps (default: the best one present)")
    parser.add_argument("--precision", default="auto", help="fp32, bf16 or fp16 (default: the device's fastest)")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def comma_separated(text: str) -> list[str]:
    return [
        item.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for item in row if item.strip()
    ]
