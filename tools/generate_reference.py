"""Write docs/reference.md from the docstrings, the command line and the registry. `make reference` runs it."""

import importlib
import inspect
from annotationlib import Format
from collections.abc import Iterator
from pathlib import Path

import griffe
import typer.main

from wmeval_sdk.cli import app
from wmeval_sdk.registry.discovery import KINDS, list_entries

ROOT = Path(__file__).parents[1]
REFERENCE_PATH = ROOT / "docs/reference.md"
LIBRARIES = ("storage", "media", "geometry", "scenes", "lanes", "synthetic", "arrays", "reference_cache", "testing")
SECTION_LABELS = {"parameters": "", "attributes": "", "returns": "Returns", "yields": "Yields", "raises": "Raises"}


def join_lines(text: str) -> str:
    """Collapse `text` to one line."""
    return " ".join(text.split())


def format_docstring(member: griffe.Object) -> Iterator[str]:
    """Yield the Markdown blocks of a Google-style docstring."""
    sections = (
        member.docstring.parse("google", warnings=False, returns_multiple_items=False) if member.docstring else ()
    )
    for section in sections:
        kind = section.kind.value
        if kind == "text":
            yield section.value
        elif kind in ("parameters", "attributes"):
            yield "\n".join(f"- `{item.name}`: {join_lines(item.description)}" for item in section.value)
        elif kind in ("returns", "yields", "raises"):
            for item in section.value:
                name = f" `{item.annotation}`" if kind == "raises" else f" {item.name}" if item.name else ""
                yield f"{SECTION_LABELS[kind]}{name}: {join_lines(item.description)}"
        elif kind == "admonition":
            yield f"```text\n{section.value.description}\n```"


def format_signature(name: str, function: griffe.Function) -> str:
    """Format a call signature, without `self`."""
    signature = str(function.signature(name=name, return_type=function.name != "__init__"))
    return signature.replace("(self, /", "(").replace("(cls, ", "(").replace("(self, ", "(").replace("(self)", "()")


def is_property(member: griffe.Object) -> bool:
    """Return whether a class member is read without a call."""
    return member.is_attribute or any("overridable" in str(decorator.value) for decorator in member.decorators)


def format_attribute(member: griffe.Object) -> str:
    """Format a field or a property as a list item."""
    annotation = member.annotation if member.is_attribute else member.returns
    value = getattr(member, "value", None)
    has_default = value is not None and "class-attribute" in member.labels and "attrs.field" not in str(value)
    declaration = member.name + (f": {annotation}" if annotation else "") + (f" = {value}" if has_default else "")
    return f"- `{declaration}`" + (f" {join_lines(member.docstring.value)}" if member.docstring else "")


def format_member(name: str, member: griffe.Object) -> Iterator[str]:
    """Yield the Markdown blocks of one exported name."""
    yield f"### `{name}`"
    if member.is_function:
        yield f"`{format_signature(name, member)}`"
    elif member.is_class:
        if member.bases:
            yield f"Subclass of {', '.join(f'`{base}`' for base in member.bases)}."
        if "__init__" in member.members and len(member["__init__"].parameters) > 1:
            yield f"`{format_signature(name, member['__init__'])}`"
    elif member.is_type_alias:
        yield f"`type {name} = {member.value}`"
    yield from format_docstring(member)
    children = [child for key, child in member.members.items() if key[0] != "_"] if member.is_class else []
    attributes = [child for child in children if is_property(child) and (child.docstring or child.annotation)]
    if attributes:
        yield "\n".join(map(format_attribute, attributes))
    for method in (child for child in children if not is_property(child) and child.docstring):
        yield f"#### `{format_signature(f'{name}.{method.name}', method)}`"
        yield from format_docstring(method)


def format_module(module: griffe.Module) -> Iterator[str]:
    """Yield the Markdown blocks of a module's public names."""
    yield f"## `{module.path}`"
    yield from format_docstring(module)
    defined = [name for name, member in module.members.items() if name[0] != "_" and not member.is_alias]
    for name in sorted(getattr(importlib.import_module(module.path), "__all__", defined), key=str.lower):
        member = module[name]
        yield from format_member(name, member.final_target if member.is_alias else member)


def format_commands() -> Iterator[str]:
    """Yield the Markdown blocks of every command and flag."""
    yield "## Command line"
    for name, command in typer.main.get_command(app).commands.items():
        yield f"### `wmeval {name}`"
        yield join_lines(command.help)
        items = []
        for parameter in command.params:
            is_argument = parameter.param_type_name == "argument"
            flags = parameter.name.upper() if is_argument else " / ".join(parameter.opts + parameter.secondary_opts)
            default = f" Default: `{parameter.default}`." if isinstance(parameter.default, str | Path) else ""
            items.append(f"- `{flags}`: {parameter.help or ''}{default}".rstrip(": "))
        yield "\n".join(items)


def format_registry() -> Iterator[str]:
    """Yield one table for each kind of built-in part, with its options."""
    yield "## Built-in parts"
    yield "The page of each family describes the options. `wmeval list` also shows the parts of other plugins."
    entries = sorted((e for e in list_entries() if e.origin.startswith("wmeval-sdk ")), key=lambda entry: entry.name)
    for kind in KINDS:
        rows = [f"| {kind.title()} | Summary | Options |", "|---|---|---|"]
        for entry in (entry for entry in entries if entry.kind == kind):
            factory = entry.load()
            signature = inspect.signature(factory.__init__, annotation_format=Format.FORWARDREF)
            options = [] if kind in ("recipe", "suite") else list(signature.parameters)[1:]
            rows.append(f"| `{entry.name}` | {entry.summary} | {', '.join(f'`{option}`' for option in options)} |")
        yield "\n".join(rows)


def generate_reference() -> str:
    """Return the text of the reference page."""
    package = griffe.load("wmeval_sdk", search_paths=[ROOT])
    blocks = [
        "# Reference",
        "Generated from the source by `make reference`. The examples use `import wmeval_sdk as wm`.",
        *format_commands(),
        *format_module(package),
        *(block for library in LIBRARIES for block in format_module(package[library])),
        *format_registry(),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(generate_reference(), encoding="utf-8")
