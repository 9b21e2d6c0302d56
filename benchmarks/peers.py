"""burnish beside what a user would pick instead: the same data, model, threads and torch, on the CPU, in turns.

    make bench [BENCH="embed fit-mlp --rounds 1"]

`--data` is a folder with flickr8k/ (train.csv, val.csv), eurosat/ (train/, val/), spider/ (train.jsonl, val.jsonl),
kather/ and grocery/ (train.csv, val.csv), and camvid/ (train/, val/, classes.txt).
"""

import argparse
import math
import multiprocessing
import os
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from contests import classify, dino, dino_quality, embed, fit, generate, segment, seq2seq, vljepa
from contests.contest import Options

from burnish.hardware import choose_machine, matrix_rate, peak_memory

CONTESTS = {**vljepa.CONTESTS, **dino.CONTESTS, **seq2seq.CONTESTS, **embed.CONTESTS, **fit.CONTESTS}
CONTESTS |= classify.CONTESTS | segment.CONTESTS | generate.CONTESTS | dino_quality.CONTESTS


def alone(function, *arguments):
    """burnish tunes the allocator, and peak memory never falls, so no two contenders may share a process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")) as process:
        return process.submit(function, *arguments).result()


def probe_machine():
    machine = choose_machine("cpu")
    return machine.precision, machine.describe(), max(matrix_rate(machine, fresh=True) for _ in range(10))


def quietly(contender, options):
    """What a contender prints is shown only if it fails."""
    with (options.scratch / "log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        try:
            return contender(options), peak_memory()
        except Exception:
            traceback.print_exc()
            return None, 0


def play(contest, args, precision):
    """Shows each contender after its last turn. The matrix rate is the best between turns, since it drifts."""
    has_bf16, rates = precision == "bf16", []
    results = {name: [] for name in contest.contenders if has_bf16 or name not in contest.only_with_bf16}
    for rounds_left in reversed(range(args.rounds or contest.rounds)):
        ours = None
        with tempfile.TemporaryDirectory() as folder:
            for number, name in enumerate(results):
                (scratch := Path(folder, str(number))).mkdir()
                sizes = args.steps, args.scenes, args.minutes
                options = Options(
                    args.data, scratch, has_bf16, *sizes, args.sql_run, args.classify_run, args.converted, ours
                )
                result, memory = alone(quietly, contest.contenders[name], options)
                if result is None:
                    sys.exit(f"{name} failed:\n{(scratch / 'log').read_text()[-4000:]}")
                ours = ours or result
                results[name].append((result, memory))
                if result.flops_per_item:
                    rates.append(alone(probe_machine)[2])
                if not rounds_left:
                    show(contest, name, results, max(rates, default=None))


def in_digits(figure):
    return f"{figure:,.0f}" if figure >= 1000 else f"{figure:.4g}"


def show(contest, name, results, rate):
    rounds, ours = results[name], next(iter(results.values()))
    costs = [result.seconds / result.items for result, _ in rounds]
    figures = sorted(cost if contest.unit == "s" else 1 / cost for cost in costs)
    spread = f" ({in_digits(figures[0])} to {in_digits(figures[-1])})" if len(figures) > 1 else ""
    peak = max(memory for _, memory in rounds)
    parts = [f"{in_digits(median(figures))} {contest.unit}{spread}", f"{peak / 1e9:.1f} GB" * contest.shows_memory]
    own_costs = [peer.our_seconds or own.seconds / own.items for (peer, _), (own, _) in zip(rounds, ours)]
    if rounds is not ours and math.inf not in own_costs and not any(own.fell_short for own, _ in ours):
        ratios = sorted(cost / own for cost, own in zip(costs, own_costs))
        spread = f" ({ratios[0]:.2f} to {ratios[-1]:.2f})" if len(ratios) > 1 else ""
        bound = "more than " * any(result.fell_short for result, _ in rounds)
        parts.append(f"burnish is {bound}{median(ratios):.2f} x as fast{spread}")
    if flops := rounds[0][0].flops_per_item:
        parts.append(f"{flops / median(costs) / rate:.0%} of {rate / 1e9:.0f} GFLOP/s, the matrix rate")
    print(f"  {name}\n      {'; '.join(filter(None, [*parts, rounds[-1][0].note]))}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contests", nargs="*", metavar="CONTEST", help=f"by default all: {', '.join(CONTESTS)}")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--rounds", type=int, help="by default 3; more for short contests, and 1 for long ones")
    parser.add_argument("--steps", type=int, default=10, help="training steps to time, where a step is long")
    parser.add_argument("--scenes", type=int, default=1000, help="training images for `vljepa-base`")
    parser.add_argument("--minutes", type=float, help="burnish's time budget in `segment`; by default it has none")
    parser.add_argument("--sql-run", help="a seq2seq run on Spider for `generate`; by default a short one is made")
    parser.add_argument("--classify-run", help="a classify run on Grocery for `predict`, likewise")
    parser.add_argument("--converted", type=Path, help="a folder in which to keep the peers' converted models")
    args = parser.parse_args()
    if unknown := set(args.contests) - set(CONTESTS):
        parser.error(f"no contest {', '.join(unknown)}; choose from {', '.join(CONTESTS)}")
    args.data = args.data.resolve()

    precision, machine, rate = alone(probe_machine)
    print(f"{machine}: matrix rate {rate / 1e9:.0f} GFLOP/s. Medians, with the least and the most.")
    with tempfile.TemporaryDirectory() as scratch:
        names = args.contests or list(CONTESTS)
        args.converted = args.converted or Path(scratch)
        if any(name.startswith("generate") for name in names) and args.sql_run is None:
            args.sql_run = alone(generate.short_run, args.data, Path(scratch, "sql"))
        if any(name.startswith("predict") for name in names) and args.classify_run is None:
            args.classify_run = alone(embed.short_run, args.data, Path(scratch, "classifier"))
        for name in names:
            print(f"\n{name}: {CONTESTS[name].title}", flush=True)
            play(CONTESTS[name], args, precision)


if __name__ == "__main__":
    main()
