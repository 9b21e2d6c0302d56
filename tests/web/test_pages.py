import json
import os
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from burnish.cli import main
from tests.report.written import FINISHED, MARKUP, Page, training, write_run
from tests.web.serving import served


def test_a_folder_lists_its_runs_as_they_come(tmp_path):
    with served(tmp_path) as client:
        assert "No runs here yet" in client.get("/").text
        write_run(tmp_path / "sweep" / "lr &amp; #1", **FINISHED, notes=[MARKUP])
        write_run(tmp_path / "young", status="running", steps=0)
        write_run(tmp_path / "newer", format=99)
        listing = Page(client.get("/").text)
        assert "chrf 41.2 → 63.4" in listing.text and "Running, at step 9" in listing.text
        link = next(found["href"] for _, found in listing.tags if "sweep" in found.get("href", ""))
        page = Page(client.get(link).text)
        assert "sweep/lr &amp; #1" in page.text and MARKUP in page.text
        report = next(found["href"] for _, found in page.tags if found.get("href", "").startswith("/report"))
        assert "Settings and versions" in client.get(report).text


def test_curves_are_drawn_again_only_when_the_run_has_moved(tmp_path):
    with served(write_run(tmp_path, training([5.0]), status="running", steps=0).path) as client:
        known = {"If-None-Match": client.get("/live/run").headers["ETag"]}
        assert client.get("/live/run", headers=known).status_code == 304
        with (tmp_path / "metrics.jsonl").open("a") as log:
            log.write(json.dumps(training([4.321], start=2)[0]) + '\n{"step": 3, "lo')
        assert "training 4.321" in Page(client.get("/live/run", headers=known).text).text
        assert [line["loss"] for line in client.get("/api/history?after=1").json()] == [4.321]

        known = {"If-None-Match": client.get("/live/run").headers["ETag"]}
        (tmp_path / "run.log").write_text("long ago\n" + f"Encoding {MARKUP}\n" * 9)
        text = Page(client.get("/live/run", headers=known).text).text
        assert f"Encoding {MARKUP}" in text and "long ago" not in text


def test_no_address_is_a_path(tmp_path):
    outside = write_run(tmp_path / "outside").path
    write_run(tmp_path / "runs" / "inside")
    with served(tmp_path / "runs") as client:
        assert client.get("/api/summary?run=inside").status_code == 200
        for name in ("../outside", str(outside), "inside/../../outside", "\0"):
            assert client.get("/api/summary", params={"run": name}).status_code == 404
        for address in ("/inside/config.yaml", "/static/..%2Fapp.py", "/static/..%2Fstatic%2Fapi.js", "/static/x.js"):
            assert client.get(address).status_code in (400, 404)


def test_the_api_page_is_whole_and_needs_no_network(tmp_path):
    with served(tmp_path) as client:
        page = Page(client.get("/docs").text)
        assert all(path in page.text for path in client.get("/openapi.json").json()["paths"])
        addresses = {found.get("src") or found.get("href") for _, found in page.tags} - {None, "data:,"}
        assert all(address.startswith("/") and client.get(address).status_code == 200 for address in addresses)


def test_the_command_names_what_is_wrong(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for words, message in [
            ([tmp_path / "nowhere"], "not a folder"),
            ([tmp_path, "--data", tmp_path / "nowhere"], "does not exist"),
            ([tmp_path, "--port", taken.getsockname()[1]], "Choose another --port"),
            ([tmp_path, "--port", 70000], "Choose another --port"),
        ]:
            assert main(["serve", *map(str, words)]) == 2 and message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM to catch")
def test_the_command_watches_without_torch_and_stops_on_a_signal(tmp_path):
    write_run(tmp_path, status="running")
    program = "import sys; sys.modules['torch'] = None; from burnish.cli import main; sys.exit(main(sys.argv[1:]))"
    words = [sys.executable, "-c", program, "serve", tmp_path, "--port", "0", "--json"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = json.loads(server.stdout.readline())["url"]
            assert address.startswith("http://127.0.0.1:")
            assert "Running, at step 9" in httpx.get(address, trust_env=False, timeout=60).text
        finally:
            server.send_signal(signal.SIGTERM)
        assert server.wait(30) == 143 and "Traceback" not in server.stderr.read()
