import json
import subprocess
import sys

import burnish
from burnish.cli import main
from tests.readers.drawn import as_csv, save

ROWS = [{"input": f"café\u2028\x1b[2J {n}", "target": f"out {n}"} for n in range(20)]


def write(folder, header=("input", "target")):
    return str(save(folder / "a.csv", as_csv([header, *(row.values() for row in ROWS), ("no target", "")])))


def test_rows_are_json_lines_and_nothing_else(tmp_path, capsys):
    path = write(tmp_path, ("mr", "ref"))
    assert main(["check", path, "--rows", "--data.input_column", "mr", "--data.target_column=ref"]) == 0
    out, err = capsys.readouterr()
    assert [json.loads(line) for line in out.splitlines()] == ROWS
    assert "café" in out
    assert "\x1b" not in out
    assert "a.csv, line 22" in err


def test_exit_codes(tmp_path, capsys):
    path = write(tmp_path)
    assert main(["check", path]) == 0
    assert 'line 22: "target" is empty' in capsys.readouterr().out
    assert main(["check", path, "--strict", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["skipped"][0]["line"]) == (False, 22)
    assert main(["check", str(tmp_path / "absent.csv")]) == 2


def test_python_takes_the_same_settings(tmp_path):
    config = save(tmp_path / "a.yaml", "data:\n  val_share: 5e-1\ntrain:\n  lr: 3e-4\n")
    report = burnish.check(write(tmp_path), config=config, settings={"data.max_bad_share": 0.01})
    assert report.splits["val"]["rows"] == 10
    assert "allows 1%" in report.refusals[0]


def test_torch_is_not_imported(tmp_path):
    program = "import sys; from burnish.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", program, "check", write(tmp_path)], capture_output=True).returncode == 0
    )
