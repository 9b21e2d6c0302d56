"""Selective decoding against evenly spaced decoding, on a video joined from captioned images shown for uneven times.

    python benchmarks/narration.py RUN VAL [--images 40]

RUN needs a decoder. Each image is scored, by CIDEr against its captions, on the text that stands at the middle of its
time; for evenly spaced decoding, that of the nearest decoding point. Both decode the same smoothed vectors.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image

import burnish
from burnish.metrics.text import cider
from burnish.readers import read_records
from burnish.recipes.vljepa import video
from burnish.recipes.vljepa.video import live_segments, ward_segments

FRAMES_PER_SECOND = 6
SHORTEST, LONGEST = 1.5, 20  # seconds, drawn evenly on a log scale
PHASES = 8


def write_video(path, images, frame_counts):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=FRAMES_PER_SECOND, width=224, height=224, bit_rate=2_000_000)
        for image, count in zip(images, frame_counts):
            picture = Image.open(image).convert("RGB").resize((224, 224))
            for _ in range(count):
                container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("val")
    parser.add_argument("--images", type=int, default=40)
    args = parser.parse_args()

    captions = defaultdict(list)
    for record in read_records(args.val):
        captions[record.image].append(record.caption)
    random = np.random.default_rng(0)
    images = random.choice(sorted(captions), args.images, replace=False).tolist()
    counts = (FRAMES_PER_SECOND * np.exp(random.uniform(np.log(SHORTEST), np.log(LONGEST), len(images)))).astype(int)
    middles, seconds = (counts.cumsum() - counts / 2) / FRAMES_PER_SECOND, counts.sum() / FRAMES_PER_SECOND

    encoding = burnish.load(args.run).encoding
    with tempfile.TemporaryDirectory() as scratch:
        write_video(Path(scratch, "joined.mp4"), images, counts)
        moments = list(video.moments(encoding, str(Path(scratch, "joined.mp4"))))

    def written(segments):
        return encoding.written(torch.from_numpy(np.stack([segment.mean for segment in segments])))

    def score(segments, texts, times):
        places = np.searchsorted([segment.end for segment in segments], times).clip(max=len(segments) - 1)
        return float(np.mean(cider([texts[place] for place in places], [captions[image] for image in images])))

    at_each_moment = written(moments)

    def evenly(decodes):
        """Averaged over where the first point falls."""
        grids = ((np.arange(decodes) + (phase + 0.5) / PHASES) * seconds / decodes for phase in range(PHASES))
        nearest = (grid[np.abs(grid - middles[:, None]).argmin(axis=1)] for grid in grids)
        return float(np.mean([score(moments, at_each_moment, times) for times in nearest]))

    print(f"{len(images)} images in {seconds:.0f} s")
    for name, segments in {
        "selective": ward_segments(moments, video.THRESHOLD),
        "live": list(live_segments(moments, video.THRESHOLD, video.LIVE_MEMORY)),
    }.items():
        ours, decodes = score(segments, written(segments), middles), len(segments)
        print(f"{name}: {decodes} decodes, CIDEr {ours:.1f}")
        for factor in (1, 2, 2.85, 4, 6):
            print(f"  evenly spaced, {factor} x the decodes: CIDEr {evenly(round(factor * decodes)):.1f}")


if __name__ == "__main__":
    main()
