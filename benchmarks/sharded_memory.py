"""Each rank's memory for a ViT-L's student and teacher under FSDP2, against one process, on the CPU.

python benchmarks/sharded_memory.py [--arch vit_large] [--ranks 2]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from bare_steps import draw_images, on_ranks

# Few and small crops: what is measured is the state, which does not depend on them.
SETTINGS = {"train.device": "cpu", "train.precision": "fp32", "parallel.strategy": "fsdp", "vit.drop_path_rate": 0}
SETTINGS |= {"crops.global_size": 32, "crops.local_count": 0, "dino.prototypes": 4096, "ibot.prototypes": 4096}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", default="vit_large")
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args()
    settings = SETTINGS | {"vit.arch": args.arch, "train.batch_size": args.ranks}
    with tempfile.TemporaryDirectory() as scratch:
        data = draw_images(Path(scratch), 4 * args.ranks, side=64)
        one, several = (on_ranks(size, data, 2, settings) or sys.exit("A rank failed.") for size in (1, args.ranks))
    print(f"{'':12}{'parameters and optimizer':>30}{'peak of the process':>26}{'loss':>10}")
    for name, found in (("one process", one[0]), *((f"rank {rank}", found) for rank, found in enumerate(several))):
        cells = [f"{found[key] / 1e9:.2f} GB ({found[key] / one[0][key] - 1:+.1%})" for key in ("state", "peak")]
        print(f"{name:12}{cells[0]:>30}{cells[1]:>26}{found['loss']:>10.5f}")


if __name__ == "__main__":
    main()
