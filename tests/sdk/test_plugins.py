import json
import os
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import attrs
import pytest
import typer

import wmeval_sdk as wm
from wmeval_sdk.cli import app
from wmeval_sdk.registry.discovery import list_entries
from wmeval_sdk.registry.options import CommandLineValue

if TYPE_CHECKING:
    import decimal
    from fractions import Fraction


def install_plugin(directory, name, source):
    """Make a distribution with a wmeval entry point, as pip would leave it."""
    (directory / f"{name}.py").write_text(f"import wmeval_sdk as wm\n{source}")
    (directory / f"{name}-1.dist-info").mkdir()
    (directory / f"{name}-1.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (directory / f"{name}-1.dist-info/entry_points.txt").write_text(f"[wmeval]\nplugin = {name}\n")
    return {"env": os.environ | {"PYTHONPATH": str(directory)}}


def format_hook(entries, name="wmeval_metrics"):
    return f"@wm.hookimpl\ndef {name}():\n    return {entries!r}\n"


def test_list_reports_broken_plugin_and_loads_others(tmp_path, wmeval):
    install_plugin(tmp_path, "crashes", "raise RuntimeError('import failed')")
    install_plugin(tmp_path, "misspelt", format_hook({}, "wmeval_metric"))
    listed = wmeval.process(
        "list", "metrics", **install_plugin(tmp_path, "valid", format_hook({"custom": ("valid:Custom", "Summary.")}))
    )
    assert "crashes" in listed.stderr and "import failed" in listed.stderr and "wmeval_metric" in listed.stderr
    assert ["custom", "valid", "Summary."] in [line.split() for line in listed.stdout.splitlines()]
    assert "miou" in listed.stdout


def test_duplicate_name_error_names_both_plugins(tmp_path, wmeval):
    install_plugin(tmp_path, "first", format_hook({"duplicate": "first:A"}))
    message = wmeval.process(
        "list", status=2, **install_plugin(tmp_path, "second", format_hook({"duplicate": "second:B"}))
    ).stderr
    assert "'duplicate'" in message and "first" in message and "second" in message


@pytest.mark.parametrize("code", ["import wmeval_sdk", "sys.argv[1:] = ['--help']", "sys.argv[1:] = ['list']"])
def test_startup_imports_neither_torch_nor_numpy(code):
    report = "atexit.register(lambda: print('heavy:', {'torch', 'numpy'} & set(sys.modules)))"
    run = "from wmeval_sdk.cli import main; main()" if "argv" in code else ""
    process = subprocess.run(
        [sys.executable, "-c", f"import atexit, sys; {report}; {code}; {run}"], capture_output=True
    )
    assert process.returncode == 0 and b"heavy: set()" in process.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["guesing", "--model", "guesser"], "Did you mean 'guessing'?"),
        (["guessing", "--model", "guessr"], "Did you mean 'guesser'?"),
        (["guessing", "--model", "guesser", "--metrics", "eror"], "Did you mean 'error'?"),
        (["guessing", "--model", "guesser", "--set", "model.scal=1"], "Did you mean 'scale'?"),
        (["guessing", "--model", "guesser", "--set", "tsk.unit=1"], "Did you mean 'task'?"),
        (["guessing", "--model", "guesser", "--set", "task.unit=1.5"], "takes int, not '1.5'"),
        (["guessing", "--model", "guesser", "--set", "task.unit"], "KEY=VALUE"),
        (["guessing", "--model", "guesser", "--device", "abacus"], "device 'abacus'"),
        (["guessing", "--model", "guesser", "--precision", "half"], "Unknown precision"),
        (["guessing", "--model", "nowhere.py:Model"], "no Python file nowhere.py"),
        (["guessing"], "either a model or predictions"),
        (["missing.toml", "--model", "guesser"], "Cannot read the recipe missing.toml"),
        (["vspw-seg", "--model", "guesser"], "takes a PixelAdapter or LatentAdapter"),
    ],
)
def test_run_reports_user_error_in_one_line(wmeval, arguments, message):
    output = wmeval.error("run", *arguments)
    assert message in output and len(output.splitlines()) == 1


def test_json_output_is_valid_if_model_prints(tmp_path, wmeval):
    (tmp_path / "verbose.py").write_text(
        "import wmeval_sdk as wm\nclass Model(wm.ModelAdapter):\n"
        "    def __init__(self, offset: float = 0):\n        self.offset = offset\n"
        "    def guess(self, ids, truth):\n        print('hello')\n        return truth + self.offset\n"
    )
    output = wmeval("run", "guessing", "--model", tmp_path / "verbose.py:Model", "--set", "model.offset=2", "--json")
    document = json.loads(output.out)
    assert list(document) == ["scores", "coverage", "provenance"]
    assert document["scores"]["error"].items() >= {"value": pytest.approx(2), "n": 60, "unit": "m"}.items()
    assert "hello" in output.err


@attrs.frozen(kw_only=True)
class Options(wm.Metric):
    name_: str = ""
    flag: bool = False
    size: tuple[int, int] | None = None
    names: tuple[str, ...] = ()
    path: Path | None = Path("a")


@pytest.mark.parametrize(
    ("option", "text", "value"),
    [
        ("name_", "007", "007"),
        ("name_", "none", "none"),
        ("flag", "False", False),
        ("size", "3,4", (3, 4)),
        ("size", "[3, 4]", (3, 4)),
        ("names", "car", ("car",)),
        ("names", "car, traffic light", ("car", "traffic light")),
        ("path", "2024", Path("2024")),
        ("path", "none", None),
    ],
)
def test_command_line_value_is_parsed_as_option_type(option, text, value):
    assert getattr(wm.metric(Options, **{option: CommandLineValue(text)}), option) == value


@pytest.mark.parametrize(("option", "value"), [("flag", "no"), ("size", (1, 2, 3)), ("size", (1.5, 2))])
def test_option_rejects_lossy_conversion(option, value):
    with pytest.raises(wm.UserError, match=f"option {option}"):
        wm.metric(Options, **{option: value})


@pytest.mark.parametrize("name", [entry.name for entry in list_entries("recipe")])
def test_every_recipe_round_trips_through_toml(tmp_path, name):
    recipe = wm.recipe(name, limit=3)
    recipe.save(tmp_path / "recipe.toml")
    reloaded = wm.recipe(tmp_path / "recipe.toml")
    assert reloaded.fingerprint == recipe.fingerprint != wm.recipe(name, limit=4).fingerprint


@pytest.mark.parametrize("metrics", ['["{0}"]', '[{{use = "{0}"}}]', '"{0}"'])
def test_recipe_file_cannot_run_code(tmp_path, metrics):
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    metrics = metrics.format(f"{tmp_path}/code.py:x")
    (tmp_path / "recipe.toml").write_text(f'dataset = "numbers"\ntask = "guessing"\nmetrics = {metrics}')
    with pytest.raises(wm.UserError, match="cannot name code"):
        wm.recipe(tmp_path / "recipe.toml")
    assert not (tmp_path / "ran").exists()


type Mode = Literal["fast", "exact"]


class Annotated(wm.Metric):
    def __init__(self, mode: Mode | None = None, ratio: Fraction = 0, scale: decimal.Decimal = 0, count: "int" = 0):  # noqa: UP037
        self.mode, self.count = mode, count


def test_options_resolve_aliases_and_skip_names_of_type_checker():
    metric = wm.metric(Annotated, mode=CommandLineValue("exact"), ratio=3, scale=2, count=CommandLineValue("4"))
    assert metric.options() == {"mode": "exact", "ratio": 3, "scale": 2, "count": 4}
    with pytest.raises(wm.UserError, match=r"'fast', 'exact'.*not 'exakt'"):
        wm.metric(Annotated, mode="exakt")
    with pytest.raises(wm.UserError, match="takes int"):
        wm.metric(Annotated, count=1.5)


@pytest.mark.parametrize(
    "text",
    ["metrics = " + "[" * 5000 + "]" * 5000, "a" + ".a" * 100 + " = 1", "#" * 2**21],
    ids=["arrays", "tables", "size"],
)
def test_recipe_file_past_limits_is_one_error(tmp_path, wmeval, text):
    (tmp_path / "recipe.toml").write_text(text)
    assert len(wmeval.error("run", tmp_path / "recipe.toml", "--model", "guesser").splitlines()) == 1


def test_every_command_parameter_has_help():
    commands = typer.main.get_command(app).commands
    assert len(commands) == 13
    assert not [(name, option.name) for name in commands for option in commands[name].params if not option.help]


def test_error_message_escapes_control_characters(wmeval):
    assert "'\\x1b[2J'" in wmeval.error("run", "guessing", "--model", "\x1b[2J")


def test_error_collector_reports_nested_errors_together():
    with pytest.raises(wm.UserError) as raised, wm.ErrorCollector() as outer:
        with outer.catch(), wm.ErrorCollector() as inner:
            inner.add("first")
            inner.add("second")
        raise wm.UserError("third")
    assert str(raised.value) == "The input has 3 problems:\n- first\n- second\n- third"
