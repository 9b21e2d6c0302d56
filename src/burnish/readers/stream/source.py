"""From DATA to a stream. Every row is checked, and a sample of them goes the usual way, to plan and to measure with."""

import hashlib
import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from burnish import console
from burnish.config.shared import DataSettings
from burnish.errors import InputError
from burnish.readers.layouts import read_dataset, split_of_path
from burnish.readers.locate import walk
from burnish.readers.names import counted
from burnish.readers.record import Dataset
from burnish.readers.report import DataReport
from burnish.readers.rows import add_table
from burnish.readers.stream.files import StreamFile, stream_file
from burnish.readers.stream.rows import BAD, Part, Stream, index_of, short_key

_MOST_THREADS = 32
_FEWEST_PARTS_SAMPLED = 4


class StreamSource:
    def __init__(self, settings: DataSettings) -> None:
        self.settings, root = settings, Path(settings.path).expanduser()
        if not root.exists():
            raise InputError(f'"{settings.path}" is not a file or a folder. Check the path.')
        named = [(root.joinpath(*parts), split_of_path(parts)) for parts in walk(root)] if root.is_dir() else []
        self._files: dict[str, list[StreamFile]] = {}
        for path, split in named or [(root, None)]:
            if file := stream_file(path, settings):
                self._files.setdefault(split or "train", []).append(file)
        if "train" not in self._files:
            raise InputError(f"{root} holds no WebDataset shards or Parquet files to train on. Leave out data.stream.")
        if (settings.group_column or settings.twin_column) and not (settings.val or "val" in self._files):
            raise InputError("With data.stream, groups cannot be held out. Give the validation data with --val.")
        self._sizes = self._check_every_row()

    def sample(self) -> Dataset:
        """Some training rows from parts all over the stream, and the other splits whole."""
        dataset, wanted = Dataset(), self.settings.stream_sample
        parts = [(file, number, rows) for file, sizes in self._sizes for number, (rows, _) in enumerate(sizes) if rows]
        most = -(-wanted // max(1, min(_FEWEST_PARTS_SAMPLED, len(parts))))
        for at in np.random.default_rng(0).permutation(len(parts)):
            file, number, rows = parts[at]
            if (taken := min(rows, most, wanted)) > 0:
                table, columns = file.sample(number, taken)
                add_table(dataset, table, columns, "train")
                wanted -= taken
        dataset.sources = list(dict.fromkeys(dataset.sources))
        for name in ("val", "test"):
            for file in self._files.get(name, []):
                for part in read_dataset(file.path, self.settings).splits.values():
                    dataset.split(name, part.kind).records += part.records
                    dataset.split(name, part.kind).bad_rows += part.bad_rows
        return dataset

    def stream(self, held_out: Collection[str], report: DataReport) -> tuple[Stream, dict[str, Any]]:
        """Without the bad rows and those like `held_out`. Also returns its fingerprint, and adds to `report`."""
        unwanted = np.array([BAD, *map(short_key, held_out)], np.uint64)
        parts, digest, rows, bad, problems = [], hashlib.sha256(), 0, 0, []
        for file, sizes in self._sizes:
            index, start = index_of(file), 0
            is_left_out = np.isin(index.keys, unwanted)
            for number, (size, stored_bytes) in enumerate(sizes):
                left_out = np.flatnonzero(is_left_out[start : start + size])
                parts.append(Part(file, number, size - len(left_out), left_out, stored_bytes))
                start += size
            digest.update(index.digest.encode())
            rows, bad = rows + len(index.keys), bad + int((index.keys == BAD).sum())
            problems += index.problems
        stream = Stream(parts, int(self.settings.stream_megabytes * 1e6))
        report.notes.append(
            f"Training streams {counted(len(stream), 'row')} from {counted(len(self._sizes), 'file')}, leaving out "
            f"{bad:,} bad and {rows - bad - len(stream):,} held out. The figures above are those of a sample."
        )
        listed = {row[:2] for row in report.skipped if row.line}
        report.skipped += [row for row in problems if row[:2] not in listed]
        if bad and (self.settings.strict or bad > self.settings.max_bad_share * rows):
            rule = "--strict" if self.settings.strict else "--data.max_bad_share"
            report.refusals.append(
                f"{bad:,} of the {rows:,} streamed rows are bad, more than {rule} allows. {problems[0]}"
            )
        return stream, {"stream rows": len(stream), "stream content": digest.hexdigest()[:16]}

    def _check_every_row(self) -> list[tuple[StreamFile, list[tuple[int, int]]]]:
        files, sizes = self._files["train"], []
        pool = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1))
        try:
            with console.progress("Checking the stream's files", len(files)) as advance:
                for file, rows in zip(files, pool.map(lambda file: len(index_of(file).keys), files)):
                    sizes.append((file, file.parts(rows)))
                    advance(1)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return sizes
