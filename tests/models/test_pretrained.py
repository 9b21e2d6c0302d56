"""Finding models by name, against a stand-in for the Hub on the loopback address."""

import hashlib
import json
import re
import shutil
import socket
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from burnish.errors import InputError, MachineError
from burnish.models import pretrained
from burnish.runs import Run
from burnish.runs.pins import Pins

COMMIT = "1" * 40
FILES = {"README.md": b"card", "config.json": b"{}", "model.safetensors": b"weights", "tf_model.h5": b"other weights"}


class Hub(BaseHTTPRequestHandler):
    """Has the model `lab/model`. The server's `state` is open, gated or down."""

    def do_GET(self):
        path, state = self.path.partition("?")[0], self.server.state
        self.server.requests.append(path)
        name = path.rpartition("/")[2]
        if state == "down":
            self.close_connection = True
        elif "/lab/model" not in path:
            self.answer(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            listing = [{"type": "file", "path": name, "size": len(FILES[name]), "oid": digest(name)} for name in FILES]
            self.answer(200, json.dumps(listing).encode())
        elif path.startswith("/api/"):
            about = {"id": "lab/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
            self.answer(200, json.dumps(about).encode())
        elif state == "gated" and name != "README.md":
            self.answer(401, b"{}", {"X-Error-Code": "GatedRepo"})
        else:
            self.answer(200, FILES[name], {"X-Repo-Commit": COMMIT, "ETag": f'"{digest(name)}"'})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def digest(name):
    return hashlib.sha1(b"blob %d\0%s" % (len(FILES[name]), FILES[name])).hexdigest()


def connect_only_to(allowed, address, *arguments, connect=socket.create_connection, **options):
    if tuple(address) != allowed:
        pytest.fail(f"the client went past the stand-in, to {address}")
    return connect(address, *arguments, **options)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.state, server.requests = "open", []
        address = f"http://127.0.0.1:{server.server_port}"
        download = partial(huggingface_hub.snapshot_download, endpoint=address, cache_dir=tmp_path, token=False)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(socket, "create_connection", partial(connect_only_to, server.server_address))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(pretrained, "_from_hub", pretrained._from_hub.__wrapped__)  # as each new process would
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_model_is_fetched_once_and_then_needs_no_network(hub, capsys):
    folder = pretrained.local_folder("lab/model")
    assert capsys.readouterr().err == "Fetching lab/model from the Hugging Face Hub\n"  # and no bar, in a log
    assert sorted(path.name for path in folder.iterdir()) == ["README.md", "config.json", "model.safetensors"]
    hub.state, hub.requests = "down", []
    assert pretrained.local_folder("lab/model") == folder and not hub.requests


def test_a_run_keeps_to_the_commit_that_it_started_from(hub, tmp_path):
    pins = Pins(Run(tmp_path / "run"))
    with pins.in_force(), pins.taking_more():
        first = pretrained.local_folder("lab/model")
    pins.save()
    later = shutil.copytree(first, first.with_name("2" * 40))  # as when another program fetches a newer commit
    (first.parent.parent / "refs/main").write_text(later.name)
    assert pretrained.local_folder("lab/model") == later

    shutil.rmtree(first)
    hub.requests = []
    with Pins(Run(tmp_path / "run")).in_force():
        assert pretrained.local_folder("lab/model") == first
    assert hub.requests and all(COMMIT in path for path in hub.requests)


@pytest.mark.parametrize("state", ["down", "offline"])
def test_a_model_that_another_program_cached_without_its_card_works(hub, monkeypatch, state):
    folder = huggingface_hub.snapshot_download("lab/model", allow_patterns=["config.json", "model.safetensors"])
    hub.state = "down"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", state == "offline")
    assert str(pretrained.local_folder("lab/model")) == folder


@pytest.mark.parametrize("begun", [False, True])
@pytest.mark.parametrize(("offline", "cure"), [(False, "Check the name and the network"), (True, "HF_HUB_OFFLINE")])
def test_an_uncached_model_says_how_to_get_it(hub, monkeypatch, begun, offline, cure):
    if begun:
        huggingface_hub.snapshot_download("lab/model", allow_patterns=["config.json", "README.md"])
    hub.state = "down"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    with pytest.raises(MachineError, match=rf"not cached.*{cure}.*hf download lab/model --local-dir FOLDER"):
        pretrained.local_folder("lab/model")


def test_a_gated_model_says_what_to_do_until_that_is_done(hub):
    hub.state = "gated"
    for _ in range(2):
        with pytest.raises(InputError, match=re.escape("terms at https://huggingface.co/lab/model, then log in")):
            pretrained.local_folder("lab/model")
    hub.state = "open"
    assert (pretrained.local_folder("lab/model") / "model.safetensors").read_bytes() == b"weights"


def test_a_mistyped_name(hub):
    with pytest.raises(InputError, match="neither a folder here nor a model"):
        pretrained.local_folder("lab/modle")
