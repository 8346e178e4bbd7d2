"""Loading by hub id, from a server on loopback that answers as the hub does."""

import hashlib
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from snakefuse.codecs.load import load

constants = pytest.importorskip("huggingface_hub.constants")
COMMIT = "c0" * 20


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        owner, model, _, _, name = self.path[1:].split("/", 4)
        folder = self.server.root / model
        error = "GatedRepo" if owner == "gated" else None if folder.exists() else "RepoNotFound"
        error = error or (None if (folder / name).exists() else "EntryNotFound")
        content = b"" if error else (folder / name).read_bytes()
        self.send_response({None: 200, "GatedRepo": 401}.get(error, 404))
        headers = {"X-Error-Code": error} if error else {"ETag": hashlib.sha1(content).hexdigest()}
        for key, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def use_port(tmp_path, monkeypatch):
    def use_port(port):
        endpoint = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("NO_PROXY", "*")
    return use_port


@pytest.fixture
def hub(use_port, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root = tmp_path / "hub"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        use_port(server.server_port)
        yield server.root
        server.shutdown()


@pytest.mark.parametrize(("kind", "subfolder"), [("snac", ""), ("bigvgan", ""), ("oobleck", "vae")])
def test_a_model_is_downloaded_once(kind, subfolder, saved, hub):
    shutil.copytree(saved(kind)[0], hub / "codec" / subfolder)
    assert load("maker/codec").name.lower() == kind
    shutil.rmtree(hub)
    assert load("maker/codec").name.lower() == kind


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("maker/typo", "the hub has no such model"),
        ("gated/codec", "gated.*HF_TOKEN"),
        ("maker/codec", "no config.json"),
    ],
)
def test_what_the_hub_refuses(name, message, hub):
    (hub / "codec").mkdir(parents=True)
    with pytest.raises((RuntimeError, ValueError), match=message):
        load(name)


def test_with_no_network(use_port):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        use_port(closed.getsockname()[1])
        with pytest.raises(RuntimeError, match="no network"):
            load("maker/codec")
