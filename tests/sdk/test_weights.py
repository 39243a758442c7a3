import errno
import functools
import hashlib
import http.server
import random
import threading
import time

import filelock
import huggingface_hub.constants
import pytest

import wmeval_sdk as wm

GOOD_SHA256 = hashlib.sha256(b"good").hexdigest()
CONTENT = random.Random(0).randbytes(4000)


@pytest.fixture
def start_server(monkeypatch):
    """Return a function that serves a request handler on the loopback interface, and returns its URL."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "DOWNLOAD_CHUNK_SIZE", 100)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    servers = []

    def start(handler):
        servers.append(server := http.server.HTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def server_url(tmp_path, start_server):
    """The URL of `tmp_path`, which contains good.bin and bad.bin."""
    (tmp_path / "good.bin").write_bytes(b"good")
    (tmp_path / "bad.bin").write_bytes(b"bad")
    return start_server(functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path))


@pytest.fixture
def remote_file(start_server, empty_cache):
    """One file. Each entry of `responses_to_send` is a status, or "truncate" to disconnect after 1,000 bytes."""

    class Handler(http.server.BaseHTTPRequestHandler):
        content, supports_ranges = CONTENT, True
        responses_to_send, offsets, extra_headers = [], [], {}

        def do_GET(self):
            response = self.responses_to_send.pop(0) if self.responses_to_send else 200
            offset = int(self.headers.get("Range", "bytes=0-")[6:-1]) if self.supports_ranges else 0
            self.offsets.append(offset)
            self.send_response(response if response not in (200, "truncate") else 206 if offset else 200)
            headers = {"ETag": hashlib.sha256(self.content).hexdigest(), "Content-Length": len(self.content) - offset}
            if response not in (200, "truncate"):
                headers["Content-Length"] = 0
            elif offset:
                headers["Content-Range"] = f"bytes {offset}-{len(self.content) - 1}/{len(self.content)}"
            for name, value in (headers | self.extra_headers).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET" and response in (200, "truncate"):
                self.wfile.write(self.content[offset : offset + 1000 if response == "truncate" else None])

        do_HEAD = do_GET  # noqa: N815

    Handler.url = start_server(Handler)
    Handler.weights = wm.Weights(f"{Handler.url}/model.pt")
    return Handler


def test_fetch_tries_mirrors_until_checksum_matches(server_url, empty_cache):
    weights = wm.Weights([f"{server_url}/missing.bin", f"{server_url}/bad.bin", f"{server_url}/good.bin"], GOOD_SHA256)
    weights.fetch().write_bytes(b"corrupt")
    assert weights.fetch().read_bytes() == b"good"
    with pytest.raises(wm.UserError, match=r'(?s)bad.bin.*SHA-256.*"fid.weights": PATH'):
        wm.Weights(f"{server_url}/bad.bin", GOOD_SHA256, option="fid.weights").fetch()


def test_offline_mode_uses_the_cache_and_never_the_network(server_url, empty_cache, monkeypatch):
    wm.Weights(f"{server_url}/good.bin").fetch()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert wm.Weights(f"{server_url}/good.bin").fetch().read_bytes() == b"good"
    with pytest.raises(wm.UserError, match="HF_HUB_OFFLINE"):
        wm.Weights(f"{server_url}/bad.bin").fetch()


def test_fetch_command_downloads_and_run_records_checksum(server_url, empty_cache, tmp_path, wmeval):
    (tmp_path / "model.py").write_text(
        "import wmeval_sdk as wm\nclass Model(wm.ModelAdapter):\n"
        f"    weights = wm.Weights('{server_url}/good.bin')\n    def guess(self, ids, truth):\n        return truth\n"
    )
    assert "good.bin" in wmeval("fetch", "guessing", "--model", tmp_path / "model.py:Model").out
    (tmp_path / "good.bin").unlink()
    document = wmeval.json("run", "guessing", "--model", tmp_path / "model.py:Model")
    assert document["provenance"]["weights"] == {"good.bin": GOOD_SHA256}

    (empty_cache / "unrelated.txt").write_text("not wmeval's")
    assert "downloads" in wmeval("cache").out
    wmeval("cache", "--clear")
    assert [path.name for path in empty_cache.rglob("*") if path.is_file()] == ["unrelated.txt"]


@pytest.mark.parametrize(("supports_ranges", "expected_offsets"), [(True, [0, 1000, 2000]), (False, [0, 0, 0])])
def test_download_retries_server_error_and_dropped_connection(remote_file, supports_ranges, expected_offsets):
    remote_file.supports_ranges = supports_ranges
    remote_file.responses_to_send += [503, 200, "truncate", "truncate"]
    assert remote_file.weights.fetch().read_bytes() == CONTENT
    assert remote_file.offsets[2:] == expected_offsets


@pytest.mark.parametrize(("content", "expected_offset"), [(CONTENT, 1000), (CONTENT[::-1], 0)], ids=["same", "changed"])
def test_second_fetch_resumes_only_an_unchanged_file(remote_file, content, expected_offset):
    remote_file.responses_to_send += [200, "truncate", 404]
    with pytest.raises(wm.UserError, match="404"):
        remote_file.weights.fetch()
    remote_file.content = content
    path = remote_file.weights.fetch()
    assert (path.read_bytes(), remote_file.offsets[-1]) == (content, expected_offset)
    assert not list(path.parent.glob(".partial*"))


@pytest.mark.parametrize(
    ("content", "content_type"),
    [(b"\n <!DOCTYPE HTML><title>Log in</title>", "application/octet-stream"), (b"<p>Log in", "text/html")],
)
def test_html_reply_is_not_cached(remote_file, empty_cache, content, content_type):
    remote_file.content, remote_file.extra_headers = content, {"Content-Type": content_type}
    with pytest.raises(wm.UserError, match="HTML page"):
        remote_file.weights.fetch()
    assert not [path for path in empty_cache.rglob("*") if path.is_file() and path.name != ".lock"]
    remote_file.content = CONTENT  # a binary file is accepted under either content type
    assert remote_file.weights.fetch().read_bytes() == CONTENT


def test_previously_cached_html_is_replaced(remote_file):
    remote_file.weights.fetch().write_text("<html>Log in</html>")
    assert remote_file.weights.fetch().read_bytes() == CONTENT


def test_read_only_cache_serves_fetched_weights(remote_file, monkeypatch):
    def raise_read_only(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    path, request_count = remote_file.weights.fetch(), len(remote_file.offsets)
    monkeypatch.setattr(filelock.FileLock, "acquire", raise_read_only)
    assert (remote_file.weights.fetch(), len(remote_file.offsets)) == (path, request_count)


def test_unwritable_cache_downloads_once_per_process(remote_file, empty_cache, caplog):
    empty_cache.write_text("a file, because root ignores permission bits")
    path, request_count = remote_file.weights.fetch(), len(remote_file.offsets)
    assert (remote_file.weights.fetch(), len(remote_file.offsets)) == (path, request_count)
    assert path.read_bytes() == CONTENT
    assert "WMEVAL_CACHE" in caplog.text


@pytest.mark.parametrize(("error_code", "cause"), [("GatedRepo", "is gated"), ("RepoNotFound", "is private")])
def test_restricted_repository_error_explains_login(remote_file, monkeypatch, tmp_path, error_code, cause):
    download = functools.partial(
        huggingface_hub.hf_hub_download, endpoint=remote_file.url, cache_dir=tmp_path / "hub", token=False
    )
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    remote_file.responses_to_send += [401] * 5
    remote_file.extra_headers = {"X-Error-Code": error_code}
    with pytest.raises(wm.UserError, match=f"{cause}.*hf auth login"):
        wm.Weights("hf://owner/repository/model.pt").fetch()
