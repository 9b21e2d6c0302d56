"""One run on two nodes, as two torchrun launchers on loopback with a cache each, against the run in one process.

python benchmarks/two_nodes.py [--ranks-on-node 2] [--steps 20]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bare_steps import draw_images
from torch.distributed import run as torchrun

import burnish
from burnish.api.launch import ON_LOOPBACK, loopback_store


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks-on-node", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, store = Path(scratch), loopback_store()  # the first launcher is this process, so it shares the store
        (folder / "images").mkdir()
        command = ["-m", "burnish", "train", str(draw_images(folder / "images", 80, side=48)), "--preset", "tiny"]
        command += ["--max-steps", str(args.steps), "--train.device", "cpu", "--parallel.strategy", "fsdp", "--out"]
        nodes = ["--nnodes=2", f"--nproc-per-node={args.ranks_on_node}", "--master-addr=127.0.0.1"]
        nodes += [f"--master-port={store.port}", "--local-addr=127.0.0.1"]
        os.environ.update(ON_LOOPBACK, BURNISH_CACHE=str(folder / "first"), OMP_NUM_THREADS="1")

        started = time.perf_counter()
        second = [sys.executable, "-m", "torch.distributed.run", *nodes, "--node-rank=1", *command, folder / "nodes"]
        with subprocess.Popen(second, env=os.environ | {"BURNISH_CACHE": str(folder / "second")}) as other:
            try:
                torchrun.main([*nodes, "--node-rank=0", *command, str(folder / "nodes")])
            except BaseException:
                other.terminate()
                raise
        between = time.perf_counter()
        subprocess.run([sys.executable, *command, folder / "alone"], check=True, capture_output=True)
        ratio = (between - started) / (time.perf_counter() - between)

        runs = [burnish.Run(folder / name) for name in ("nodes", "alone")]
        losses = [[line["loss"] for line in run.history if "loss" in line] for run in runs]
        apart = max(abs(one / other - 1) for one, other in zip(*losses, strict=True))
        print(
            f"Two nodes of {args.ranks_on_node} ranks: verified {runs[0].summary['verified']}, {ratio:.1f} x the time"
        )
        print(f"The losses of {args.steps} steps differ from one process's by at most {apart:.1e} of their size")


if __name__ == "__main__":
    main()
