"""What `check --deep` finds of faults that were planted in class folders, beside cleanlab's Datalab.

    python benchmarks/deep_check.py ../shared/data/eurosat/train [--seeds 1 2]

Labels: 5% move to another class at random. The figure is how many of these are among as many most suspect images.
Copies: 100 images get an altered copy. One is found if it is grouped with its source, and any other image that is
grouped with one is a false alarm. Datalab gets the very embeddings that burnish used.
"""

import argparse
import csv
import random
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from cleanlab import Datalab
from PIL import Image, ImageEnhance
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import normalize

import burnish
from burnish.api.deep.embedding import backbone_for, colour_statistics
from burnish.config.shared import DataSettings
from burnish.hardware import choose_machine
from burnish.inference.encoder import Picture
from burnish.metrics.suspects import joined
from burnish.readers import check_data
from burnish.readers.intensity import FULL

FLIPPED_SHARE, COPIES, FALSE_SHARE = 0.05, 100, 0.01
ALTERATIONS = ("resized", "recompressed", "brightened", "cropped", "all four")
PENALTIES = (3, 30)


def write_copy(source, alteration, draw, path):
    """To three quarters of the size; JPEG quality 50; 15% brighter; a tenth off the width and the height, anywhere."""
    image = Image.open(source).convert("RGB")
    if alteration in ("cropped", "all four"):
        width, height = (round(0.9 * side) for side in image.size)
        left, top = draw.randint(0, image.width - width), draw.randint(0, image.height - height)
        image = image.crop((left, top, left + width, top + height))
    if alteration in ("resized", "all four"):
        image = image.resize([round(0.75 * side) for side in image.size])
    if alteration in ("brightened", "all four"):
        image = ImageEnhance.Brightness(image).enhance(1.15)
    image.save(path, quality=50 if alteration in ("recompressed", "all four") else 90)
    return str(path)


def deep_findings(table, **columns):
    with table.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values())])
    return burnish.check(table, deep=True).deep


def datalab(issue, features, labels=None, **inputs):
    lab = Datalab({"label": labels}, label_name="label") if labels else Datalab({"row": list(range(len(features)))})
    lab.verbosity = 0
    lab.find_issues(features=features, issue_types={issue: {}}, **inputs)
    return lab.get_issues(issue)


def flipped_labels(paths, labels, embed, draw, scratch):
    classes, labels = sorted(set(labels)), list(labels)
    flipped = set(draw.sample(range(len(paths)), round(FLIPPED_SHARE * len(paths))))
    for at in sorted(flipped):
        labels[at] = draw.choice([name for name in classes if name != labels[at]])

    def result(ranked, called):
        among, rightly = len(flipped & set(ranked[: len(flipped)])), len(flipped & set(called))
        return among, f"{among} of the first {len(flipped)}; calls {len(called)} wrong, {rightly} rightly"

    def by_datalab(features, **inputs):
        issues = datalab("label", features, labels, **inputs)
        return result(np.argsort(issues.label_score.to_numpy()), np.flatnonzero(issues.is_label_issue))

    def with_a_head(features):
        heads = (LogisticRegression(C=penalty, max_iter=200) for penalty in PENALTIES)
        chances = (cross_val_predict(head, features, labels, method="predict_proba") for head in heads)
        return max(by_datalab(features, pred_probs=each) for each in chances)

    rows = deep_findings(scratch / "labels.csv", image=paths, label=labels).wrong_labels
    ranked, vectors = [paths.index(row["image"]) for row in rows], embed(paths)
    print(f"  burnish: {result(ranked, ranked)[1]}")
    print(f"  Datalab: {by_datalab(vectors.numpy())[1]}")
    print(f"  Datalab, with the best cross-validated head: {with_a_head(normalize(vectors.numpy()))[1]}")
    with_colours = joined(vectors, colour_statistics(paths, FULL)).numpy()
    print(f"  The same, on burnish's whitened features with colours: {with_a_head(with_colours)[1]}")


def planted_copies(paths, embed, draw, scratch):
    sources = draw.sample(range(len(paths)), COPIES)
    planted = {len(paths) + at: (source, ALTERATIONS[at % len(ALTERATIONS)]) for at, source in enumerate(sources)}
    paths = paths + [write_copy(paths[at], how, draw, scratch / f"{copy}.jpg") for copy, (at, how) in planted.items()]
    others = set(range(len(paths))) - set(planted) - set(sources)

    def result(pairs):
        groups = {at: {at} for at in range(len(paths))}
        for first, second in pairs:
            group = groups[first] | groups[second]
            groups |= dict.fromkeys(group, group)
        found = Counter(how for copy, (source, how) in planted.items() if source in groups[copy])
        alarms = sum(len(groups[at]) > 1 for at in others)
        kinds = ", ".join(f"{how} {found[how]}" for how in ALTERATIONS)
        return f"finds {found.total()} ({kinds}); {alarms} false alarms among {len(others)}"

    rows = deep_findings(scratch / "copies.csv", image=paths).near_duplicates
    print(f"  burnish: {result((paths.index(row['image']), paths.index(row['other']['image'])) for row in rows)}")
    originals = [{"image": path} for path in paths[:-COPIES]]
    report = burnish.check(originals, val=[{"image": path} for path in paths[-COPIES:]])
    left_out = len(originals) - report.splits["train"]["rows"]
    print(f"  The ordinary check, with the copies for validation: leaves out {left_out} training images")
    vectors = normalize(embed(paths).numpy())
    issues = datalab("near_duplicate", vectors)
    print(f"  Datalab: {result((at, other) for at, group in enumerate(issues.near_duplicate_sets) for other in group)}")
    scores, nearest = issues.near_duplicate_score.to_numpy(), (vectors @ vectors.T - 2 * np.eye(len(paths))).argmax(1)
    print(f"  Copies whose nearest embedding is their source's: {sum(nearest[at] == planted[at][0] for at in planted)}")
    threshold = np.sort(scores[sorted(others)])[int(FALSE_SHARE * len(others))]
    pairs = ((at, nearest[at]) for at in np.flatnonzero(scores < threshold))
    print(f"  Datalab, with the threshold that calls {FALSE_SHARE:.0%} of the others: {result(pairs)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder of images for each class")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    args = parser.parse_args()
    data = check_data(DataSettings(path=str(args.data.resolve())), 0)
    paths, labels = map(list, zip(*sorted((record.image, record.label) for record in data.rows)))
    encoder = backbone_for(data, None, choose_machine("cpu"), FULL)

    def embed(files):
        return encoder.class_tokens(list(map(Picture.of, files)))

    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"Seed {seed}, flipped labels")
            flipped_labels(paths, labels, embed, random.Random(seed), Path(scratch))
            print(f"Seed {seed}, planted copies")
            planted_copies(paths, embed, random.Random(seed), Path(scratch))


if __name__ == "__main__":
    main()
