"""Starting from the cache when the hub fails. The hub is a mock on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api, hf_hub_download, snapshot_download

from despina.errors import StartupError
from despina.models.weights.checkpoint import locate, locate_adapter, locate_tokenizer
from despina.protocol.settings import EngineSettings

NAME, OLD, NEW = "someone/model", "a" * 40, "b" * 40
READ_BY_TRANSFORMERS = "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if hub.fails_at is not None and hub.fails_at in self.path:
            return self.reply(hub.status, b"<html>Sign in to this network</html>")
        if "/tree/" in self.path:
            listed = [
                {"type": "file", "path": name, "size": len(data), "oid": name}
                for name, data in hub.files.items()
            ]
            return self.reply(200, json.dumps(listed).encode())
        if "/api/" in self.path:
            return self.reply(200, json.dumps({"id": NAME, "sha": hub.described}).encode())
        *_, revision, name = self.path.split("/")
        if revision not in ("main", hub.commit):
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        data = hub.files[name]
        self.reply(200, data, {"X-Repo-Commit": hub.commit, "ETag": hashlib.sha1(data).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(endless, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {each.name: each.read_bytes() for each in endless.iterdir()}
        server.files |= dict.fromkeys(["tokenizer_config.json", "trainer_state.json"], b"{}")
        server.files |= {"adapter_config.json": b"{}", "adapter_model.safetensors": b"weights"}
        server.commit = server.described = OLD
        server.fails_at = None
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("time.sleep", lambda _: None)  # Between the hub client's retries.
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def located(revision=None):
    return locate(
        NAME, EngineSettings(revision=revision), with_weights=True, on_progress=lambda _: None
    )


def test_a_mirror_may_describe_a_newer_commit_than_it_has(hub):
    hub.described = NEW
    assert located().name == OLD


@pytest.mark.parametrize("status", [200, 401, 404, 429, 503])
def test_a_cached_model_starts_whatever_the_hub_answers(hub, caplog, status):
    cached = located(), locate_tokenizer(NAME, None), locate_adapter(NAME)
    hub.fails_at, hub.status = "", status
    assert (located(), locate_tokenizer(NAME, None), locate_adapter(NAME)) == cached
    assert status == 200 or "Using the cached commit aaaaaaaa" in caplog.text


@pytest.mark.parametrize("fails_at", ["/tree/", "tokenizer.json", "model.safetensors"])
def test_an_update_that_fails_halfway_leaves_the_last_whole_commit(hub, fails_at):
    located()
    hub.commit = hub.described = NEW
    hub.fails_at, hub.status = fails_at, 403
    assert located().name == OLD
    hub.fails_at = None
    assert located().name == NEW


@pytest.mark.parametrize("offline", [True, False])
def test_a_cache_that_transformers_filled(hub, monkeypatch, offline):
    for name in READ_BY_TRANSFORMERS:
        hf_hub_download(NAME, name)
    snapshot_download(NAME, allow_patterns="model*")  # As for shards. It caches the list of files.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    hub.fails_at, hub.status = "", 503
    assert {each.name for each in located().iterdir()} == {*READ_BY_TRANSFORMERS}


def test_neither_another_branch_nor_half_a_model_stands_in(hub):
    whole = located()
    shutil.copytree(whole, whole.with_name(NEW))
    (whole.parent.parent / "refs/quantised").write_text(NEW)
    (whole / "model.safetensors").unlink()
    hub.fails_at, hub.status = "", 503
    with pytest.raises(StartupError, match=r"could not be downloaded: .*503"):
        located()
    assert located("quantised").name == located(NEW).name == NEW
    with pytest.raises(StartupError, match="could not be downloaded"):
        located("other")
