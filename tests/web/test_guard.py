import socket

import pytest

from burnish.errors import InputError
from burnish.web import guard
from burnish.web.guard import Access
from burnish.web.server import address_to_open
from tests.report.written import write_run
from tests.web.serving import served


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with served(write_run(tmp_path_factory.mktemp("run")).path) as client:
        yield client


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),  # through an SSH tunnel
        ({"Host": "[::1]:9000"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Host": "localhost:80@other.example"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
    ],
)
def test_only_its_own_names_and_pages_are_answered(client, headers, status):
    answer = client.get("/api/summary", headers=headers)
    assert answer.status_code == status and "default-src 'self'" in answer.headers["Content-Security-Policy"]


def test_uploads_are_limited_whether_or_not_they_state_their_size(client, monkeypatch):
    monkeypatch.setattr(guard, "MOST_UPLOAD_BYTES", 1000)
    statuses = [client.post("/api/caption", content=body).status_code for body in (bytes(1001), iter([bytes(600)] * 2))]
    assert statuses == [413, 413]
    assert "no release" in client.post("/api/caption", content=bytes(1000)).json()["detail"]


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "localhost"])
def test_loopback_needs_no_token(host):
    assert Access.when_bound_to(host) == Access()


@pytest.mark.parametrize(
    ("host", "names"), [("0.0.0.0", []), ("", []), ("::", []), ("192.0.2.1", []), ("127.0.0.1", ["proxy.example"])]
)
def test_whatever_others_can_reach_needs_one(host, names):
    access = Access.when_bound_to(host, names, token="")
    assert len(access.token) >= 32 and address_to_open(host, 80, access).endswith(f":80/?token={access.token}")
    assert not access.allows_host("other.example") and all(map(access.allows_host, names))
    assert access.allows_host("192.0.2.1:80") == (not names)


def test_a_weak_token_is_refused():
    with pytest.raises(InputError, match="16 or more"):
        Access.when_bound_to("0.0.0.0", token="1234")


def test_the_token_opens_the_server(tmp_path):
    access = Access.when_bound_to("0.0.0.0")  # its rules only: the server listens on loopback
    with served(write_run(tmp_path).path, access) as client:
        for address in ("/", "/?token=wrong", "/?token=%C3%A9", "/api/summary", "/report", "/openapi.json"):
            assert client.get(address, headers={"Authorization": "Bearer wrong"}).status_code == 401
        headers = {"Authorization": f"Bearer {access.token}", "Host": socket.gethostname()}
        assert client.get("/api/summary", headers=headers).status_code == 200
        welcome = client.get("/", params={"token": access.token})
        assert welcome.headers["Location"] == "/" and "HttpOnly" in welcome.headers["Set-Cookie"]
        assert client.get("/api/summary").status_code == 200
