"""Loading by hub id, from a server on loopback that answers as the hub does."""

import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from snakefuse.cli.codecs.load import load
from snakefuse.models import BigVGAN

constants = pytest.importorskip("huggingface_hub.constants")
file_download = pytest.importorskip("huggingface_hub.file_download")
COMMIT = "c0" * 20


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        """It answers /api/models/OWNER/MODEL with a list of files, and /OWNER/MODEL/resolve/REVISION/NAME with one."""
        is_listing = self.path.startswith("/api/")
        owner, model, *rest = self.path.partition("?")[0].removeprefix("/api/models")[1:].split("/", 4)
        folder, error, content = self.server.root / model, None, b""
        if not folder.exists():
            error = "RepoNotFound"
        elif is_listing:
            files = [{"rfilename": each.relative_to(folder).as_posix()} for each in folder.rglob("*") if each.is_file()]
            content = json.dumps({"id": f"{owner}/{model}", "sha": COMMIT, "siblings": files}).encode()
        elif owner == "gated":
            error = "GatedRepo"
        else:
            content = (folder / rest[-1]).read_bytes()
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
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, file_download):  # old versions copy it as they are imported
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)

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


def test_only_the_config_and_the_shards_of_one_checkpoint_are_downloaded(saved, hub, tmp_path):
    original = load(str(saved("dac")[0])).model
    original.save_pretrained(hub / "codec", variant="fp32", max_shard_size="30KB")
    wanted = {path.name for path in (hub / "codec").iterdir()}
    assert len(wanted) > 3
    for unwanted in ("model.fp16.safetensors", "modeling.py"):
        (hub / "codec" / unwanted).touch()
    torch.testing.assert_close(load("maker/codec").model.state_dict(), original.state_dict(), atol=0, rtol=0)
    assert {path.name for path in tmp_path.glob("cache/*/snapshots/*/*")} == wanted


def test_from_pretrained_takes_a_revision_and_works_offline(saved, hub, monkeypatch):
    folder = shutil.copytree(saved("bigvgan")[0], hub / "vocoder")
    (folder / "bigvgan_generator.pt").rename(folder / "g_00000100")
    expected = BigVGAN.from_pretrained(folder).state_dict()
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        loaded = BigVGAN.from_pretrained("maker/vocoder", revision="v2")
        torch.testing.assert_close(loaded.state_dict(), expected, atol=0, rtol=0)
    with pytest.raises(RuntimeError, match="maker/vocoder is no folder, and cannot be downloaded: HF_HUB_OFFLINE"):
        BigVGAN.from_pretrained("maker/vocoder", revision="v3")
    with pytest.raises(RuntimeError, match=r"the cached copy of maker/vocoder \(HF_HUB_OFFLINE is set\) holds no g_1"):
        BigVGAN.from_pretrained("maker/vocoder", revision="v2", filename="g_1")


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("maker/typo", RuntimeError, "the hub has no such model"),
        ("gated/gated", RuntimeError, "gated.*HF_TOKEN"),
        ("maker/codec", ValueError, "no config.json"),
    ],
)
def test_what_the_hub_refuses(name, error, message, hub):
    (hub / "codec").mkdir(parents=True)
    (hub / "gated").mkdir()
    (hub / "gated" / "config.json").touch()
    with pytest.raises(error, match=message):
        load(name)


def test_with_no_network(use_port):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        use_port(closed.getsockname()[1])
        with pytest.raises(RuntimeError, match="no network"):
            load("maker/codec")
