import pytest

import wmeval_sdk as wm
from tests import fake_plugins
from wmeval_sdk.registry import discovery


@pytest.fixture(autouse=True)
def _toys_registered(monkeypatch):
    monkeypatch.setattr(discovery, "_added_entries", {})
    wm.add_plugin(fake_plugins)
