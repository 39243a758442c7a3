"""Hub addresses, through the real client and a loopback server that has the Hub's routes."""

import hashlib
import http.server
import json
import re
import threading
import tomllib
import urllib.parse
from pathlib import Path

import attrs
import huggingface_hub
import numpy as np
import pytest
from PIL import Image

import wmeval_sdk as wm
from tests import fake_plugins
from tests.fake_plugins import Guesser, Series, guessing
from wmeval_sdk.recipes.hub_options import resolve_hub_options
from wmeval_sdk.registry import discovery
from wmeval_sdk.storage import resolve_path


class HubHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        self.server.requests.append(path)
        api = re.fullmatch(r"/api/(?:models/)?((?:datasets/)?[^/]+/[^/]+)(?:/(revision|tree)/[^/]+)?", path)
        download = re.fullmatch(r"/((?:datasets/)?[^/]+/[^/]+)/resolve/[^/]+/(.+)", path)
        files = self.server.repositories.get((api or download or [None, None])[1])
        if files is None:
            return self.respond(404, b"", {"X-Error-Code": "RepoNotFound"})
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if api and api[2] == "tree":
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": hashes[name]} for name in files]
            return self.respond(200, json.dumps(tree).encode(), {})
        if api:
            return self.respond(200, json.dumps({"id": api[1], "sha": commit}).encode(), {})
        if download[2] not in files:
            return self.respond(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.respond(200, files[download[2]], {"X-Repo-Commit": commit, "ETag": hashes[download[2]]})

    def do_HEAD(self):
        self.do_GET()

    def respond(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch, empty_cache):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.repositories, server.requests = {}, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(discovery, "_added_entries", {})
        monkeypatch.chdir(tmp_path)
        yield server
        server.shutdown()


def read_tree(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


FILES = {"a.txt": b"1", "sub[1]/b.txt": b"2", "sub[1]/deep/c.txt": b"2", "sub[1]x/d.txt": b"3"}


@pytest.mark.parametrize("repository", ["owner/repo", "datasets/owner/repo"])
@pytest.mark.parametrize("convert", [str, Path])
def test_resolve_path_downloads_file_directory_or_repository(hub, repository, convert):
    hub.repositories[repository] = FILES
    assert resolve_path(convert(f"hf://{repository}/sub[1]/b.txt")).read_bytes() == b"2"
    assert read_tree(resolve_path(convert(f"hf://{repository}@main/sub[1]/"))) == {"b.txt": b"2", "deep/c.txt": b"2"}
    assert not any(request.endswith(("a.txt", "d.txt")) for request in hub.requests)
    root = resolve_path(convert(f"hf://{repository}"))
    assert read_tree(root) == FILES and root.resolve().name == "repo"
    assert read_tree(resolve_path(f"hf://{repository}/a.txt").parent) == {"a.txt": b"1"}


def test_resolve_path_follows_branch_and_completes_pinned_directory(hub):
    hub.repositories["owner/repo"] = FILES
    commit = hashlib.sha1(repr(FILES).encode()).hexdigest()
    resolve_path(f"hf://owner/repo@{commit}/sub[1]/b.txt")
    assert len(read_tree(resolve_path(f"hf://owner/repo@{commit}/sub[1]"))) == 2
    resolve_path("hf://owner/repo")
    hub.repositories["owner/repo"] = {"a.txt": b"new"}
    assert read_tree(resolve_path("hf://owner/repo")) == {"a.txt": b"new"}


def test_resolve_path_offline_accepts_only_complete_download(hub, monkeypatch):
    hub.repositories |= {"owner/complete": FILES, "owner/file": FILES, "owner/directory": FILES}
    addresses = ["hf://owner/complete", "hf://owner/file/a.txt", "hf://owner/directory/sub[1]"]
    paths = list(map(resolve_path, addresses))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert list(map(resolve_path, addresses)) == paths
    for address in ("hf://owner/file", "hf://owner/directory"):
        with pytest.raises(wm.UserError, match="incomplete"):
            resolve_path(address)


@pytest.mark.parametrize(
    ("address", "cause"),
    [("hf://owner/repo/no", "no file or directory no"), ("hf://owner/other", "hf://datasets/"), ("hf://owner", "name")],
)
def test_resolve_path_error_names_address_and_cause(hub, address, cause):
    hub.repositories["owner/repo"] = FILES
    with pytest.raises(wm.UserError, match=f"Cannot get {address}: .*{cause}"):
        resolve_path(Path(address))


@attrs.frozen(kw_only=True)
class StoredNumbers(wm.Dataset):
    root: Path | None = None

    def episodes(self):
        return [Series(path.name, np.array([float(path.read_text())])) for path in sorted(self.location().iterdir())]


@attrs.frozen(kw_only=True)
class StoredGuesser(wm.ModelAdapter):
    checkpoint: Path

    def guess(self, ids, truth):
        return float(self.checkpoint.read_text()) * truth


@wm.hookimpl
def wmeval_datasets():
    return {"stored-numbers": StoredNumbers}


@wm.hookimpl
def wmeval_adapters():
    return {"stored-guesser": StoredGuesser}


def test_commands_take_addresses_and_plan_downloads_nothing(hub, wmeval, monkeypatch):
    wm.add_plugin(fake_plugins)
    wm.add_plugin(__file__)
    data = "hf://datasets/owner/numbers/val"
    recipe = wm.Recipe(dataset=wm.dataset("stored-numbers", root=data), task="guessing", metrics=["error"])
    recipe.save("recipe.toml")
    assert tomllib.loads(Path("recipe.toml").read_text())["dataset"]["root"] == data
    hub.repositories["datasets/owner/numbers"] = {"val/a": b"2", "val/b": b"6", "train/c": b"100"}
    hub.repositories["owner/model"] = {"scale": b"0.25", "recipe.toml": Path("recipe.toml").read_bytes()}
    model = "--model", "stored-guesser", "--set", "model.checkpoint=hf://owner/model/scale"

    wmeval("plan", "recipe.toml", *model)
    assert hub.requests == []
    assert f"{data}: " in wmeval("fetch", "hf://owner/model/recipe.toml", *model).out
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    document = wmeval.json("run", "hf://owner/model/recipe.toml", *model, "--out", "run")
    assert document["scores"]["error"]["value"] == 0.75 * 4 and document["provenance"]["root"] == data
    assert wm.load("run").to_eval_results()[0].dataset_type == "owner/numbers"


def test_results_load_from_hub_and_are_never_written_there(hub, wmeval):
    result = wm.evaluate(guessing(), Guesser(), out="run")
    hub.repositories["owner/runs"] = {f"first/{name}": content for name, content in read_tree(Path("run")).items()}
    assert wm.load("hf://owner/runs/first").rows() == result.rows()
    assert "error" in wmeval("compare", "hf://owner/runs/first", "run").out
    writers = (
        result.save,
        lambda out: wm.report(result, out=out),
        lambda out: wm.evaluate(guessing(), Guesser(), out=out),
    )
    for write in writers:
        with pytest.raises(wm.UserError, match="Cannot write to hf://owner/runs/new"):
            write("hf://owner/runs/new")
    assert not Path("hf:").exists()


def test_videos_with_equal_files_score_as_local_copy(hub):
    for side, values in {"real": (0, 0, 60), "generated": (10, 10, 90)}.items():
        for video, value in enumerate(values):
            (directory := Path("videos", side, str(video))).mkdir(parents=True)
            for frame in range(2):
                Image.new("RGB", (16, 16), (value,) * 3).save(directory / f"{frame}.png")
    hub.repositories["datasets/owner/videos"] = read_tree(Path("videos"))
    local, remote = (
        wm.evaluate(wm.recipe("video-quality", data=f"{root}/real", metrics=["psnr"]), predictions=f"{root}/generated")
        for root in ("videos", "hf://datasets/owner/videos")
    )
    assert remote.scores == local.scores and remote["psnr"].n == 3 and remote.model == "generated"


def test_rebuilding_modified_part_is_rejected(hub):
    class Configurable(wm.ModelAdapter):
        def __init__(self, checkpoint):
            self.checkpoint, self.temperature = checkpoint, 1

    hub.repositories["owner/repo"] = FILES
    model = Configurable(Path("hf://owner/repo/a.txt"))
    model.temperature = 2
    with pytest.raises(wm.UserError, match="set after its construction"):
        wm.evaluate(guessing(), model)


def test_nested_options_resolve_and_distinguish_fingerprints(hub):
    hub.repositories["owner/repo"] = FILES
    options = {"task.encoder.checkpoint": "hf://owner/repo/sub[1]/b.txt"}
    recipe, other = (
        wm.recipe("vspw-seg", head=f"hf://owner/{name}/a.txt", options=options) for name in ("repo", "other")
    )
    assert recipe.fingerprint != other.fingerprint
    task = resolve_hub_options(recipe).task
    assert (task.head.read_bytes(), task.encoder.checkpoint.read_bytes()) == (b"1", b"2")
