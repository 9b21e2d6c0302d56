"""Time `burnish check` on a large table of text pairs, beside the standard library merely loading the same file.

    python benchmarks/check_rows.py [--rows 1000000] [--formats csv jsonl]

It then checks two tables that are mostly empty cells. Each is a whole process, start-up included. Linux and macOS only.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PEERS = {
    "csv": "import csv, sys; rows = list(csv.DictReader(open(sys.argv[1], newline='', encoding='utf-8')))",
    "jsonl": "import json, sys; rows = [json.loads(line) for line in open(sys.argv[1], encoding='utf-8')]",
}


def write_table(path: Path, count: int) -> None:
    """Distinct inputs of 16 words and targets of 8. About half of the rows need quotes, and a sixth have an accent."""
    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlu", k=draw.randint(2, 8))) for _ in range(4000)]
    words += [f"{word}," for word in words[:120]] + ["café"] * 30
    rows = (
        (f"{row} " + " ".join(draw.choices(words, k=15)), " ".join(draw.choices(words, k=8))) for row in range(count)
    )
    with open(path, "w", newline="", encoding="utf-8") as file:
        if path.suffix == ".csv":
            writer = csv.writer(file)
            writer.writerow(("input", "target"))
            writer.writerows(rows)
        else:
            file.writelines(json.dumps({"input": text, "target": target}) + "\n" for text, target in rows)


def write_sparse(folder: Path) -> dict[str, Path]:
    """Each has 1,500 pairs."""
    import openpyxl

    pairs = [[f"Move box {row} to the shelf.", f"Box {row} is on the shelf."] for row in range(1500)]
    book = openpyxl.Workbook()
    for row in (["input", "target"], *pairs):
        book.active.append(row)
    book.active["XFD2"] = "stray"
    book.save(folder / "stray.xlsx")
    with open(folder / "wide.csv", "w", newline="", encoding="utf-8") as file:
        header = ["input", "target", *(f"note {column}" for column in range(18_998))]
        (writer := csv.writer(file)).writerow(header)
        writer.writerows(pair + [""] * 18_998 for pair in pairs)
    return {
        "a workbook with a stray cell at XFD2": folder / "stray.xlsx",
        "a CSV of 19,000 columns": folder / "wide.csv",
    }


def measure(*arguments: str) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak megabytes of one Python process."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{arguments} ended with {process.returncode}")
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--formats", nargs="+", choices=PEERS, default=list(PEERS))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in args.formats:
            path = Path(folder) / f"pairs.{name}"
            write_table(path, args.rows)
            print(f"{name}: {args.rows:,} rows, {path.stat().st_size / 1e6:.0f} MB")
            peer, ours = measure("-c", PEERS[name], str(path)), measure("-m", "burnish", "check", str(path))
            for title, (seconds, cpu_seconds, megabytes) in (("standard library", peer), ("burnish check", ours)):
                print(f"  {title:<17}{seconds:6.1f} s {cpu_seconds:6.1f} CPU s {megabytes:6.0f} MB")
            print(f"  {'ratio':<17}{ours[0] / peer[0]:6.1f}   {ours[1] / peer[1]:6.1f}       {ours[2] / peer[2]:6.1f}")
        for title, path in write_sparse(Path(folder)).items():
            seconds, cpu_seconds, megabytes = measure("-m", "burnish", "check", str(path))
            print(f"{title}: {seconds:.1f} s, {cpu_seconds:.1f} CPU s, {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
