"""From checked data to the deep check's findings."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from burnish.api.deep.captions import caption_mismatches
from burnish.api.deep.embedding import backbone_for, colour_statistics, encoding_for
from burnish.config.shared import Settings
from burnish.data.cache import CachedRows
from burnish.hardware import choose_machine
from burnish.inference.encoder import Picture
from burnish.metrics import suspects
from burnish.metrics.neighbours import nearest
from burnish.readers import CheckedData, Record
from burnish.readers.crops import find_cropped_copies
from burnish.readers.intensity import Bands, Intensity
from burnish.readers.memory import is_copied_from_memory
from burnish.readers.names import counted, quoted
from burnish.recipes.vljepa.encoders import tokenised
from burnish.recipes.vljepa.encoding import Encoding
from burnish.recipes.vljepa.start import pooled
from burnish.report.deep_check import DeepFindings

_FEWEST_IMAGES, _FEWEST_OF_A_CLASS, _FEWEST_TO_JOIN = 20, 5, 50
_DOUBTFUL = 0.1  # a label's chance, as a share of its rival's
_LEAST_USUAL_FIT = 1.5
_SHOWN_NEIGHBOURS = 3


def inspect(found: DeepFindings, settings: Settings, data: CheckedData, intensity: Intensity) -> None:
    machine = choose_machine(settings.train.device, settings.train.precision)
    inspection = Inspection(found, data, settings.data.path)
    paths, digests = inspection.paths, [data.digests[path] for path in inspection.paths]
    if data.kind in ("captions", "questions"):
        encoding, found.model = encoding_for(settings.model, machine, intensity)
        found.image_size, tokens = max(encoding.preprocessing.size), encoding.cached_images(paths, digests)
        vectors = pooled(tokens).chunk(2, dim=1)[0]
        if data.kind == "captions":
            inspection.judge_captions(encoding, tokens)
    else:
        encoder = backbone_for(data, settings.model, machine, intensity)
        found.model, found.image_size = encoder.name, max(encoder.preprocessing.size)
        vectors = encoder.class_tokens(list(map(Picture, paths, digests)))
    inspection.judge_images(vectors, intensity.bands)
    if any(record.labels for record in data.rows):
        inspection.judge_labels(suspects.joined(vectors, colour_statistics(paths, intensity)))
    elif data.kind == "images":
        found.not_judged.append("Labels: the images have none.")


class Inspection:
    """All splits are judged together, with the rows that training leaves out."""

    def __init__(self, found: DeepFindings, data: CheckedData, root: str) -> None:
        self.found, self.rows, self.root = found, data.rows, os.path.join(os.path.abspath(root), "")
        self.splits = {id(record): name for name in ("train", "val", "test") for record in getattr(data, name)}
        self.firsts = list({record.image: record for record in reversed(data.rows)}.values())[::-1]
        self.paths = [str(record.image) for record in self.firsts]
        self.places: dict[str | None, int] = {path: at for at, path in enumerate(self.paths)}
        self.neighbours = torch.empty(0)
        found.images = len(self.paths)

    def judge_images(self, vectors: Tensor, bands: Bands) -> None:
        cosines, self.neighbours = nearest(vectors, None, suspects.NEIGHBOURS)
        pairs = [(part, source, "copy") for source, part in find_cropped_copies(self.paths, bands)]
        pairs += [(at, int(self.neighbours[at, 0]), "similar") for at in _where(suspects.near_duplicates(1 - cosines))]
        self.found.near_duplicates = [
            self._row(self.firsts[at], torch.cosine_similarity(vectors[at], vectors[other], dim=0), kind=kind)
            | {"other": self._about(self.firsts[other])}
            for at, other, kind in _without_loops(pairs)
        ]
        self.found.near_duplicates.sort(key=lambda row: -row["score"])
        if len(vectors) < _FEWEST_IMAGES:
            self.found.not_judged.append(f"Outliers: that takes {_FEWEST_IMAGES} images or more.")
            return
        scores, is_apart = suspects.outliers(1 - cosines)
        self.found.outliers = [self._beside_neighbours(self.firsts[at], scores[at]) for at in _where(is_apart, scores)]

    def judge_labels(self, features: Tensor) -> None:
        records = list({(r.image, r.class_name): r for r in self.rows if r.label is not None}.values())
        classes = sorted({label for record in records for label in record.labels})
        several = any(isinstance(record.label, list) for record in records)
        if len(records) < _FEWEST_IMAGES or len(classes) + several < 2:
            self.found.not_judged.append(f"Labels: that takes {_FEWEST_IMAGES} labelled images, and two classes.")
            return
        labels, columns = torch.zeros(len(records), len(classes)), {label: at for at, label in enumerate(classes)}
        for row, record in zip(labels, records):
            row[[columns[label] for label in record.labels]] = 1
        features = features[[self.places[record.image] for record in records]]
        chances, has = suspects.label_probabilities(features, labels, several=several), labels > 0
        if several:
            predicted, given = chances > 0.5, torch.where(has, chances, 1 - chances)
            is_doubtful = given < _DOUBTFUL * (1 - given)
        else:
            best = chances.amax(dim=1, keepdim=True)
            predicted, given = chances == best, chances
            is_doubtful = has & (chances < _DOUBTFUL * best)
        is_judged = self._judged_classes(classes, has, predicted)
        if not is_judged.any():
            return
        is_doubtful &= is_judged
        self.found.label_agreement = round(100 * float((predicted == has).all(dim=1).float().mean()), 1)
        lowest, self.found.wrong_labels = given.masked_fill(~is_doubtful, 1).amin(dim=1), []
        for at in _where(is_doubtful.any(dim=1), -lowest):
            likely = [classes[column] for column in _where(has[at] ^ is_doubtful[at] if several else predicted[at])]
            row = self._beside_neighbours(records[at], 1 - lowest[at])
            self.found.wrong_labels.append(row | {"suggested": likely if several else likely[0]})

    def _judged_classes(self, classes: list[str], has: Tensor, predicted: Tensor) -> Tensor:
        """Where the model knows no better, every example of a class would look wrong."""
        is_rare = has.sum(dim=0) < _FEWEST_OF_A_CLASS
        is_known = torch.stack([2 * (side & (predicted == has)).sum(0) > side.sum(0) for side in (has, ~has)]).all(0)
        for which, reason in (
            (is_rare, f"with under {_FEWEST_OF_A_CLASS} images"),
            (~is_rare & ~is_known, "that the model gets wrong half of the time or more"),
        ):
            if names := [classes[column] for column in _where(which)]:
                self.found.not_judged.append(f"The labels of {counted(len(names), 'class')} {reason}: {quoted(names)}.")
        return is_known & ~is_rare

    def judge_captions(self, encoding: Encoding, tokens: CachedRows) -> None:
        fewest = _FEWEST_IMAGES if encoding.is_aligned else _FEWEST_TO_JOIN
        if len(tokens) < fewest:
            self.found.not_judged.append(f"Captions: with this model, that takes {fewest} images or more.")
            return
        records = list({(record.image, record.caption): record for record in self.rows}.values())
        ids = list(tokenised(encoding.processor.token_ids, [str(record.caption) for record in records]))
        texts, owners = encoding.cached_texts(ids), torch.tensor([self.places[record.image] for record in records])
        if encoding.is_aligned:
            images, captions = encoding.predictions(tokens), encoding.targets(ids, texts)
        else:
            images, captions = pooled(tokens), texts[:]
        chances, usual_fit = caption_mismatches(images, captions, owners, is_aligned=encoding.is_aligned)
        if usual_fit < _LEAST_USUAL_FIT:
            self.found.not_judged.append(
                "Captions: to this model, most fit their own image little better than another. More images would "
                "help, or a --model that pairs images with text, such as SigLIP."
            )
            return
        self.found.mismatched_captions = [
            self._row(records[at], chances[at], caption=records[at].caption) for at in _where(chances > 0.5, chances)
        ]

    def _about(self, record: Record) -> dict[str, Any]:
        split = self.splits.get(id(record), "left out")
        name = (record.name or str(record.image)).removeprefix(self.root)
        name = record.where if is_copied_from_memory(str(record.image)) else name
        return {"image": record.image, "name": name, "split": split, "label": record.label}

    def _row(self, record: Record, score: Tensor, **more: Any) -> dict[str, Any]:
        return self._about(record) | {"file": record.file, "line": record.line, "score": round(float(score), 6), **more}

    def _beside_neighbours(self, record: Record, score: Tensor) -> dict[str, Any]:
        others = self.neighbours[self.places[record.image], :_SHOWN_NEIGHBOURS].tolist()
        return self._row(record, score, neighbours=[self._about(self.firsts[other]) for other in others])


def _where(is_chosen: Tensor, scores: Tensor | None = None) -> list[int]:
    """With scores, the highest first."""
    chosen = is_chosen.nonzero()[:, 0]
    return (chosen if scores is None else chosen[scores[chosen].argsort(descending=True, stable=True)]).tolist()


def _without_loops(pairs: Sequence[tuple[int, int, str]]) -> list[tuple[int, int, str]]:
    """Only those that join two groups, so that five copies of one image make four rows."""
    leaders: dict[int, int] = {}

    def leader(at: int) -> int:
        while (above := leaders.get(at, at)) != at:
            leaders[at] = leaders.get(above, above)  # which keeps the chains short
            at = above
        return at

    kept = []
    for pair in pairs:
        if (first := leader(pair[0])) != (second := leader(pair[1])):
            leaders[first] = second
            kept.append(pair)
    return kept
