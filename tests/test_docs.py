"""The code in the docs runs: each page's blocks in order, in an empty directory.

A `python` block is executed, or saved if its first line is `# NAME.py`. In a `console` block, each `$ wmeval`
line is run, and each line under it must be in its output. A `bash` block needs real data, and is not run.
"""

import re
import shlex
import sys
import types
from pathlib import Path

import pytest

from tools.generate_reference import REFERENCE_PATH, generate_reference
from wmeval_sdk.registry import discovery

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def find_code_blocks(page):
    return re.findall(r"^```(python|console)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(find_code_blocks, PAGES)), ids=lambda page: page.name)
def test_page_code_blocks_run(page, tmp_path, monkeypatch, wmeval):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(discovery, "_added_entries", {})
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
    for language, code in find_code_blocks(page):
        if language == "console":
            for command, *expected in (run.splitlines() for run in re.split(r"^\$ ", code, flags=re.MULTILINE)[1:]):
                printed = " ".join(wmeval(*shlex.split(command)[1:]).out.split())
                assert all(" ".join(line.split()) in printed for line in expected), printed
        elif file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        else:
            exec(compile(code, page.name, "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve(page):
    targets = re.findall(
        r"\]\((?!https?:|#)([^)#\s]+)", re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_reference_page_is_current():
    assert REFERENCE_PATH.read_text() == generate_reference(), "run `make reference`"
