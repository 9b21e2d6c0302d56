"""The CPU time and the memory of ranking a validation set, from its vectors, at several sizes.

    python benchmarks/retrieval_size.py [--images 1000 10000 20000] [--width 384] [--gallery 5000]

Each image has five captions. `--gallery 0` ranks all at once. The memory is the peak beyond the vectors themselves.
"""

import argparse
import time
from multiprocessing import get_context


def measure(images: int, width: int, gallery: int) -> str:
    import numpy as np
    import torch

    from burnish.hardware import peak_memory
    from burnish.metrics.retrieval import retrieve

    torch.manual_seed(0)
    pairs = np.stack([np.arange(5 * images) // 5, np.arange(5 * images)], axis=1)
    seen = torch.randn(images, width)
    read = torch.randn(images, 5, width).mul_(8).add_(seen[:, None]).flatten(0, 1)
    before, started = peak_memory(), time.process_time()
    recall = retrieve(seen, read, pairs, *[gallery] * bool(gallery)).metrics()["mean_recall"]
    seconds, memory = time.process_time() - started, peak_memory() - before
    return f"{images:,} images: {seconds:.1f} CPU seconds, {memory / 1e6:.0f} MB, mean_recall {recall:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, nargs="+", default=[1000, 10_000, 20_000])
    parser.add_argument("--width", type=int, default=384)
    parser.add_argument("--gallery", type=int, default=5000)
    args = parser.parse_args()
    for images in args.images:
        with get_context("spawn").Pool(1) as pool:  # a peak is that of a whole process
            print(pool.apply(measure, (images, args.width, args.gallery)), flush=True)


if __name__ == "__main__":
    main()
