"""The memory that `--dry-run` foretells, against the peak of the largest process of the whole command, on the CPU.

python benchmarks/dry_run_memory.py [CASE ...]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from burnish.data.scenes import write_scenes

SCRATCH = "--recipe dino --preset scratch --crops.global_size 112 --crops.local_size 48 --dino.prototypes 8192"
SCRATCH += " --ibot.prototypes 8192 --train.batch_size 16 --train.precision fp32"
CASES = {
    "vljepa-tiny": "--preset tiny",
    "vljepa-small": "--preset small",
    "dino-tiny": "--recipe dino --preset tiny",
    "dino-adapt": "--recipe dino",
    "dino-scratch": SCRATCH,
    "dino-recomputed": f"{SCRATCH} --parallel.activation_checkpointing full",
    "dino-ddp": f"{SCRATCH} --devices 2 --parallel.strategy ddp",
    "dino-fsdp": f"{SCRATCH} --devices 2 --parallel.strategy fsdp",
    "refine": "--recipe refine",
    "seq2seq-tiny": "--preset tiny",
    "seq2seq-t5-small": "",
}


def write_pairs(scenes):
    captions = [json.loads(line) for line in (scenes / "train" / "metadata.jsonl").read_text().splitlines()]
    texts = list(dict.fromkeys(str(row.get("caption") or row.get("text")) for row in captions))
    path = scenes.with_name("pairs.jsonl")
    path.write_text("".join(json.dumps({"input": f"{text}. " * 6, "target": text}) + "\n" for text in texts))
    return path


def burnish_train(words):
    """What it printed, and its peak in bytes."""
    command = [sys.executable, "-m", "burnish", "train", *map(str, words), "--json"]
    with tempfile.TemporaryFile() as said, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=said) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            said.seek(0)
            sys.exit(said.read().decode())
    return json.loads(printed), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    names = parser.parse_args().cases or list(CASES)
    with tempfile.TemporaryDirectory() as scratch:
        scenes = write_scenes(Path(scratch, "scenes"), train=48, val=8, size=112)
        bare = shutil.copytree(scenes, Path(scratch, "bare"), ignore=shutil.ignore_patterns("metadata.jsonl"))
        for name in names:
            data = write_pairs(scenes) if name.startswith("seq2seq") else bare if name == "refine" else scenes
            words = [
                data,
                "--out",
                Path(scratch, name),
                "--max-steps",
                3,
                "--train.device",
                "cpu",
                *CASES[name].split(),
            ]
            foretold, peak = burnish_train([*words, "--dry-run"])[0]["memory_per_rank"], burnish_train(words)[1]
            sizes = f"foretold {foretold / 1e6:5.0f} MB, measured {peak / 1e6:5.0f} MB"
            print(f"{name:18} {sizes}, {foretold / peak - 1:+.0%}", flush=True)


if __name__ == "__main__":
    main()
