import html
import json
import os
import re
import shutil
import subprocess

import attrs
import numpy as np
import pytest

import wmeval_sdk as wm
from tests.fake_plugins import Guesser, Guessing, Numbers, error

MARKUP_NAME = '<img src=x onerror="document.title=1">$x_{$'
# Runs beside the report, whose policy forbids scripts, and prints properties of its DOM.
INSPECTOR = """<!doctype html><iframe src="report.html" width="1200"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document;
  const all = selector => [...page.querySelectorAll(selector)];
  document.querySelector("pre").textContent = JSON.stringify({
    title: page.title, headings: all(".scores thead th").map(cell => cell.textContent),
    cells: all(".scores tbody td").map(cell => cell.textContent.trim()),
    images: all("img").map(image => [image.src.slice(0, 5), image.naturalWidth > 0]),
    sketches: all("svg").length, records: all(".record").map(record => record.textContent),
    videos: all("video").map(video => [video.videoWidth, video.duration, video.autoplay && video.muted && video.loop]),
    legends: all(".fixed .legend li").map(item => [item.textContent, item.firstChild.style.background]),
    summary: all(".summary tbody tr").map(row => [...row.children].map(cell => cell.textContent.trim())),
    fixed: all(".fixed").map(item => [...item.querySelectorAll("figcaption")].map(caption => caption.textContent)),
    scripts: all("script").length, overflows: page.documentElement.scrollWidth > 1200,
  });
};
</script>"""


class Violations(wm.Metric):
    needs = ("truth",)

    def measure(self, batch):
        sketch = [{"role": "alert", "points": [[4e6, 5e5], [4e6 + 3, 5e5]]}]
        records = [[{"rule": MARKUP_NAME, "sketch": sketch}] if truth > 2 else [] for truth in batch["truth"]]
        return {"": batch["truth"] > 2, "records": records}

    def pool(self, totals):
        return {"": totals.sums[""], "bar": wm.Quantity(totals.mean(""), series=("bars", MARKUP_NAME))}


def inspect_report(tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("no Chromium on PATH")
    (tmp_path / "inspector.html").write_text(INSPECTOR)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += f" disable-sync allow-file-access-from-files dump-dom user-data-dir={tmp_path}/profile"
    flags += " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [browser, *(f"--{flag}" for flag in flags.split()), (tmp_path / "inspector.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom)[1]))


def test_report_renders_in_browser_with_escaped_names(tmp_path, wmeval):
    recipe = wm.Recipe(dataset=Numbers(), task=Guessing(), metrics=[error, Violations])
    models = [type("Named", (Guesser,), {"name": MARKUP_NAME})(scale=0.5), Guesser()]
    runs = [wm.evaluate(recipe, model, out=tmp_path / str(index)) for index, model in enumerate(models)]
    wmeval("report", *(run.directory for run in runs), "--out", tmp_path / "report.html")

    page = inspect_report(tmp_path)

    score = runs[0]["error"]
    assert page["title"] == "wmeval report" and not page["scripts"] and not page["overflows"]
    assert page["headings"][2:4] == [MARKUP_NAME, "guesser"]
    assert f"{score.value:.3f} [{score.low:.3f}, {score.high:.3f}]" in page["cells"]
    assert page["images"] == [["data:", True]]
    assert len(page["records"]) == 2 * runs[0]["violations"].value > 0 and MARKUP_NAME in page["records"][0]
    assert page["sketches"] == 2 * (4 + 3) + len(page["records"])


class Filming(Guessing):
    def prepare(self, job):
        def draw_panels(index):
            real = np.full((16, 9, 15, 3), 100, np.uint8)
            return {"generated": real + int(99 * job.model.scale), "real": real, "classes": {MARKUP_NAME: (255, 0, 9)}}

        run = super().prepare(job)
        return lambda samples: (attrs.evolve(batch, draw=draw_panels) for batch in run(samples))


def test_report_has_summary_and_playable_videos_across_models(tmp_path):
    recipes = [
        wm.Recipe(dataset=Numbers(), task=Filming(), metrics=[error], name="videos"),
        wm.Recipe(dataset=Numbers(draw=1), task=Guessing(), metrics=[error], name="subset", limit=4),
    ]
    models = type("Named", (Guesser,), {"name": MARKUP_NAME})(scale=0.5), Guesser()
    runs = [wm.evaluate(recipe, model) for recipe in recipes for model in models]
    wm.report(*runs, out=tmp_path / "report.html")
    page = inspect_report(tmp_path)

    assert [row[0] for row in page["summary"]] == [MARKUP_NAME, "guesser"]
    assert page["summary"][1][1].startswith(f"{runs[1]['error']:.3f} [") and page["summary"][1][2].endswith("†")
    assert page["fixed"][:3] == [["generated", "generated", "real", "classes"]] * 3
    assert page["videos"] == [[15, 2, True]] * (3 * 3 + 2 * 4 * 2)
    assert page["legends"] == [[MARKUP_NAME, "rgb(255, 0, 9)"]] * 3


def test_report_plots_curves_of_records(tmp_path):
    class Curves(wm.Metric):
        needs = ("truth",)

        def measure(self, batch):
            return {"": batch["truth"], "records": [[{"curves": {"<a>": [1, 3, 2], "b": [5]}}]] * len(batch)}

    result = wm.evaluate(wm.Recipe(dataset=Numbers(), task=Guessing(), metrics=[Curves], limit=1), Guesser())
    page = wm.report(result, out=tmp_path / "report.html").read_text()
    assert 'points="0.0,50.0 50.0,25.0 100.0,37.5"' in page and "y: 1 to 5" in page and "&lt;a&gt;" in page
