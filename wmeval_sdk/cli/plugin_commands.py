"""Commands for plugin authors."""

import importlib.util
import keyword
import re
import sys
from pathlib import Path
from typing import Annotated

import typer
lazy import jinja2

from wmeval_sdk.cli import arguments
from wmeval_sdk.errors import UserError, unknown
from wmeval_sdk.registry.discovery import list_entries
from wmeval_sdk.text import escape_control_characters
lazy from wmeval_sdk.storage.files import get_hub_address
lazy from wmeval_sdk.storage.hub import resolve_path
lazy from wmeval_sdk.testing import NotChecked
lazy from wmeval_sdk.testing.plugins import check_part, find_parts

app = typer.Typer()
_TEMPLATE_KINDS = ("metric", "adapter", "dataset")


@app.command("new")
def create_plugin(
    name: Annotated[str, typer.Argument(help="The name of the directory, the package and the registered part.")],
    kind: Annotated[
        str, typer.Option(metavar="|".join(_TEMPLATE_KINDS), help="The kind of part to generate.")
    ] = "metric",
) -> None:
    """Write an installable plugin package, with a working example and a passing test."""
    module = name.replace("-", "_").lower()
    if kind not in _TEMPLATE_KINDS:
        raise unknown("kind", kind, _TEMPLATE_KINDS)
    if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9_-]*[A-Za-z0-9])?", name) or keyword.iskeyword(module):
        raise UserError(f"'{name}' cannot name a package. Use letters, digits, - and _, starting with a letter.")
    if Path(name).exists():
        raise UserError(f"{name} exists already, and is unchanged. Choose another name.")
    if (
        Path(f"{module}.py").exists()
        or importlib.util.find_spec(module)
        or any(entry.name in (name, module) for entry in list_entries())
    ):
        raise UserError(f"The name {name} is already used by a module or a plugin. Choose another.")
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    symbol = module if kind == "metric" else module.title().replace("_", "")
    files = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        f"src/{module}/__init__.py": "hooks.py",
        f"src/{module}/{kind}.py": f"{kind}.py",
        f"tests/test_{module}.py": f"test_{kind}.py",
    }
    for file, template in files.items():
        path = Path(name, file)
        path.parent.mkdir(parents=True, exist_ok=True)
        text = templates.get_template(f"{template}.jinja").render(name=name, module=module, kind=kind, symbol=symbol)
        path.write_text(text, encoding="utf-8")
    print(f"Wrote {name}/. Edit {name}/src/{module}/{kind}.py, then:")
    print(f'  pip install -e "./{name}[test]"\n  pytest {name}')
    print(f"  wmeval check {name}" + (" --data PATH" if kind == "dataset" else ""))


@app.command("check")
def check_parts(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A part, a plugin package, FILE.py or FILE.py:OBJECT.")],
    data: Annotated[Path | None, typer.Option(help="The directory or file to check a dataset on.")] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="OPTION=VALUE", help="Set an option of the part. Repeatable.")
    ] = None,
    plugins: arguments.Plugins = None,
) -> None:
    """Check metrics, adapters and datasets against their contracts. Exit with 1 if one fails."""
    arguments.add_plugins(plugins)
    options = {key.removeprefix("model."): value for key, value in arguments.parse_settings(settings).items()}
    options |= {key: resolve_path(value) for key, value in options.items() if get_hub_address(value)}
    data = resolve_path(data) if data else None
    has_failed = False
    for kind, label, source in find_parts(name):
        try:
            check_part(kind, source, options | ({"root": data} if data and kind == "dataset" else {}))
            line = f"passed       {kind} {label}"
        except NotChecked as error:
            line = f"not checked  {kind} {label}: {error}"
        except UserError as error:
            line = f"FAILED       {kind} {label}: {error}"
            has_failed = True
        print(escape_control_characters(line, keep_newlines=True))
    sys.exit(int(has_failed))
