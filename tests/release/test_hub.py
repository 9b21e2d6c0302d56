"""`--push`, and verifying by name, through the real client and a small Hub on loopback."""

import base64
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import torch
from huggingface_hub import constants

import burnish
from burnish.cli import main
from tests.release.sources import lab

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        hub.posts.append(self.path)
        if hub.refuses:
            self.answer({"error": "no such user"}, 401)
        elif self.path == "/api/repos/create":
            hub.created = json.loads(body)
            hub.files.setdefault(".gitattributes", b"*.safetensors filter=lfs")
            self.answer({"url": f"{hub.address}/lab/tiles"})
        elif "/preupload/" in self.path:
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer({"files": [{"path": file["path"], **modes} for file in json.loads(body)["files"]]})
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "deletedFile":
                    del hub.files[line["value"]["path"]]
            self.answer({"commitUrl": f"{hub.address}/lab/tiles/commit/{COMMIT}", "commitOid": COMMIT})
        else:
            self.answer({})

    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        if not files:
            self.answer({"error": "no such repository"}, 404)
        elif "/resolve/" in path:
            self.answer(files[path.partition("/resolve/")[2].partition("/")[2]])
        elif "/tree/" in path:
            self.answer([{"type": "file", "path": name, "size": len(b), "oid": digest(b)} for name, b in files.items()])
        else:
            self.answer({"id": "lab/tiles", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]})

    do_HEAD = do_GET

    def answer(self, value, status=200):
        content = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, held in {"Content-Length": len(content), "ETag": digest(content), "X-Repo-Commit": COMMIT}.items():
            self.send_header(name, str(held))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.address = f"http://127.0.0.1:{server.server_port}"
        server.posts, server.files, server.refuses = [], {}, False
        replaced = {
            "ENDPOINT": server.address,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in replaced.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.address)
        monkeypatch.setenv("HF_TOKEN", "made-up")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def push(state, folder):
    torch.save(state, folder / "flat.pt")
    return main(["release", str(folder / "flat.pt"), "--out", str(folder / "release"), "--push", "lab/tiles"])


def test_what_is_pushed_is_the_release_and_anyone_can_verify_it_by_name(hub, tmp_path):
    assert push(lab(head=True).flat(), tmp_path) == 0
    release = tmp_path / "release"
    written = {path.relative_to(release).as_posix(): path.read_bytes() for path in release.rglob("*.*")}
    assert hub.files.keys() - written.keys() == {".gitattributes"} and written.items() <= hub.files.items()
    assert hub.created.get("visibility") == "private" or hub.created["private"]
    assert burnish.export("lab/tiles", tmp_path / "half", dtype="bf16").passed
    assert burnish.verify("lab/tiles").passed


def test_a_second_push_leaves_no_file_of_the_first_model_and_all_of_the_owners(hub, tmp_path):
    hub.files |= {"pytorch_model.bin": b"older still", "onnx/model.onnx": b"too", "train_config.json": b"mine"}
    assert push(lab(head=True).flat(), tmp_path) == 0
    shutil.rmtree(tmp_path / "release")
    assert push(lab().flat(), tmp_path) == 0
    written = {path.relative_to(tmp_path / "release").as_posix() for path in (tmp_path / "release").rglob("*.*")}
    assert hub.files.keys() - written == {".gitattributes", "train_config.json"}


def test_a_release_that_fails_is_not_pushed(hub, tmp_path):
    assert push(lab().flat() | {"norm.bias": torch.full((128,), torch.nan)}, tmp_path) == 1
    assert not hub.posts


def test_a_refused_upload_keeps_the_release_and_gives_the_command(hub, tmp_path, capsys):
    hub.refuses = True
    assert push(lab().flat(), tmp_path) == 2
    assert "hf upload --private lab/tiles" in capsys.readouterr().err
    assert burnish.verify(tmp_path / "release").passed
