import numpy as np
import pytest
import torch

import wmeval_sdk as wm
from wmeval_sdk.reference_cache import ReferenceCache
from wmeval_sdk.storage import digest

pytestmark = pytest.mark.usefixtures("empty_cache")


class UserExtractor(wm.Extractor):
    pass


def raise_error():
    raise RuntimeError("unsupported frame size")


@pytest.mark.parametrize(
    "output",
    [
        np.arange(3.0),
        torch.eye(2),
        {"path": np.ones((2, 3)), "readable": np.array([True])},
        [{"boxes": np.ones((2, 4))}, {"boxes": np.ones((0, 4))}],
    ],
)
def test_output_round_trips_without_probing_a_built_in_extractor(output):
    ReferenceCache(wm.extractor("dis"), raise_error).write("video", output)
    cache = ReferenceCache(wm.extractor("dis"), raise_error)
    assert digest(cache.read("video")) == digest(output)
    assert cache.read("other video") is None
    assert ReferenceCache(wm.extractor("dis"), raise_error, settings="cuda").read("video") is None


def test_key_of_user_extractor_includes_probe_output():
    ReferenceCache(UserExtractor(), lambda: [1, 2]).write("video", np.ones(1))
    assert ReferenceCache(UserExtractor(), lambda: [1, 2]).read("video") == 1
    assert ReferenceCache(UserExtractor(), lambda: [1, 3]).read("video") is None


@pytest.mark.parametrize("probe", [raise_error, lambda: np.zeros((2, 3)), lambda: [{"boxes": np.ones((0, 4))}] * 2])
def test_uninformative_probe_disables_caching(probe):
    cache = ReferenceCache(UserExtractor(), probe)
    cache.write("video", np.ones(1))
    assert cache.read("video") is None


def test_identical_sets_have_zero_distance_after_extractor_configuration_changes():
    configuration = {}

    class Colors(wm.Extractor):
        def load(self, runtime):
            return lambda frames: frames.float().mean((2, 3)) / configuration["scale"]

    videos = {"a": np.random.default_rng(0).integers(0, 256, (8, 8, 8, 3), np.uint8)}
    for configuration["scale"] in (255, 1):
        recipe = wm.recipe("video-quality", data=videos, metrics=[wm.metric("frechet_distance", extractor=Colors())])
        assert wm.evaluate(recipe, predictions=videos)["frechet_distance/colors"].value == pytest.approx(0, abs=1e-9)


def test_unwritable_cache_only_misses(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("WMEVAL_CACHE", str(tmp_path / "file"))
    cache = ReferenceCache(wm.extractor("dis"), raise_error)
    cache.write("video", np.ones(1))
    assert cache.read("video") is None
