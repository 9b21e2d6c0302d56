"""Data that today's code reads otherwise still gives an old run the rows that it had."""

import json

import pytest

import burnish
from burnish.cli import main
from burnish.errors import InputError
from tests.compat.comparing import assert_same_training, train_command
from tests.compat.released import CHECKOUT, in_each_commit, run_python
from tests.readers import test_layouts as listed
from tests.readers.drawn import as_lines, checked, save
from tests.readers.well_known import LAYOUTS
from tests.readers.well_known.making import write

pytestmark = pytest.mark.slow

# The layouts that the released docs/data.md lists.
LISTED = [
    *(listed.tables_named_after_splits, listed.split_column, listed.flickr_original, listed.coco, listed.karpathy),
    *(listed.imagefolder, listed.sidecars, listed.shards, listed.workbook, listed.saved_to_disk, listed.parquet),
]
CHECK = """
import json, sys
from burnish.config.shared import DataSettings
from burnish.errors import InputError
from burnish.readers import check_data

for path in sys.argv[1:]:
    try:
        data = check_data(DataSettings(path=path, strict=True), 0)
        print(json.dumps([data.kind, data.fingerprint, bool(data.report.refusals)]))
    except InputError:
        print("null")
"""
TRAIN = """
import json, pathlib, sys
import burnish
from tests.compat.making import train_with_stops

request = json.loads(sys.argv[1])
train_with_stops(lambda out, calls: burnish.train(out=out, callbacks=calls, **request), pathlib.Path.cwd(), (7,))
"""


def by_old_code(old, program, arguments, folder):
    return run_python(["-c", program, *map(str, arguments)], folder, [old.source / "src", old.source, CHECKOUT])


def outcome(path, reading):
    try:
        data = checked(path, strict=True, reading=reading)
    except InputError:
        return None
    return [data.kind, data.fingerprint, bool(data.report.refusals)]


@in_each_commit("interface")
def test_the_old_rules_give_the_old_rows_and_listed_layouts_keep_theirs(old, tmp_path):
    others = [write(tmp_path / name, make().files) / make().data for name, make in LAYOUTS.items()]
    kept = [tmp_path / make.__name__ for make in LISTED]
    for make, root in zip(LISTED, kept):
        root.mkdir()
        make(root)
    before = dict(zip(others + kept, map(json.loads, by_old_code(old, CHECK, others + kept, tmp_path).splitlines())))
    trainable = {path: result for path, result in before.items() if result}
    assert {path: outcome(path, 1) for path in trainable} == trainable
    assert {path: outcome(path, 2) for path in kept} == {path: before[path] for path in kept}
    assert sum(outcome(path, 2) != result for path, result in trainable.items()) > 20


@in_each_commit("interface")
def test_a_run_on_a_layout_that_reads_otherwise_carries_on(old, tmp_path):
    """The old code took the input without its instruction."""
    rows = [{"instruction": "Add one.", "input": f"to {n}", "output": f"gives {n + 1}"} for n in range(40)]
    data = save(tmp_path / "tasks.jsonl", as_lines(rows))
    assert checked(data).rows[0].input == "Add one.\n\nto 0"
    settings = {"train.workers": 0, "train.device": "cpu"}
    request = {"data": str(data), "recipe": "seq2seq", "preset": "tiny", "max_steps": 10, "settings": settings}
    by_old_code(old, TRAIN, [json.dumps(request)], tmp_path)
    run = tmp_path / "stopped-at-7"
    assert main(train_command(request, run)) == 0
    assert_same_training(run, tmp_path / "finished")
    assert burnish.Run(run).config["data"].get("reading", 1) == 1
