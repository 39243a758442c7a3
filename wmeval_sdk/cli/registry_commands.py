"""Commands that inspect the registry, the cache and the device."""

import shutil
from typing import Annotated, Any, cast

import typer

from wmeval_sdk.cli import arguments
from wmeval_sdk.cli.run_commands import suppress_result_warnings
from wmeval_sdk.errors import UserError, unknown
from wmeval_sdk.registry.build import task
from wmeval_sdk.registry.discovery import KINDS, find_entry, list_entries
from wmeval_sdk.text import escape_control_characters
lazy from wmeval_sdk.storage import get_cache_root
lazy from wmeval_sdk.testing.doctor import run_checks

app = typer.Typer()
_LISTABLE_KINDS = [f"{kind}s" for kind in (*KINDS, "field")]


@app.command("list")
def list_parts(
    kind: Annotated[str | None, typer.Argument(help=f"List one kind only: {', '.join(_LISTABLE_KINDS)}.")] = None,
    plugins: arguments.Plugins = None,
) -> None:
    """List the registered recipes and parts with their plugins, or the tasks' batch fields."""
    arguments.add_plugins(plugins)
    if kind == "fields":  # unlike the other kinds, this imports the tasks
        for entry in list_entries("task"):
            print(f"{entry.name}: {', '.join(task(entry.name).fields)}")
        return
    if kind is not None and kind.removesuffix("s") not in KINDS:
        raise unknown("kind", kind, _LISTABLE_KINDS)
    kinds = KINDS if kind is None else [kind.removesuffix("s")]
    entries = sorted((entry for entry in list_entries() if entry.kind in kinds), key=lambda entry: entry.name)
    sources = {entry.origin: entry.origin.partition(" (")[0] for entry in entries}
    name_width = max((len(entry.name) for entry in entries), default=0)
    source_width = max(map(len, sources.values()), default=0)
    for listed_kind in kinds:
        typer.secho(f"{listed_kind.title()}s", bold=True)
        for entry in entries:
            if entry.kind == listed_kind:
                print(f"  {entry.name:{name_width}}  {sources[entry.origin]:{source_width}}  {entry.summary}")
    for entry in entries:
        find_entry(entry.kind, entry.name)  # raises if two plugins register the name


@app.command("cache")
def manage_cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete the listed files.")] = False,
    namespace: Annotated[str | None, typer.Argument(help="One cache namespace only, such as heads.")] = None,
) -> None:
    """List or clear the cache in WMEVAL_CACHE. Hugging Face Hub weights are in the Hub's cache instead."""
    directories = {path.name: path for path in sorted(get_cache_root().glob("*")) if path.is_dir()}
    if namespace is not None and namespace not in directories:
        raise unknown("cache namespace", namespace, directories)
    print(get_cache_root() if directories else f"{get_cache_root()} is empty.")
    for name, path in directories.items():
        if namespace in (None, name):
            sizes = [file.stat().st_size for file in path.rglob("[!.]*") if file.is_file()]
            if clear:
                try:
                    shutil.rmtree(path)
                except OSError as error:
                    raise UserError(f"Cannot delete {path}: {error.strerror or error}.") from error
            print(f"  {name:12} {len(sizes):6} files {sum(sizes) / 1e6:10.1f} MB{'  deleted' if clear else ''}")


@app.command("doctor")
def check_device(
    device: arguments.Device = None,
    precision: Annotated[str, typer.Option(metavar="auto|float32", help="The precision of the networks.")] = "auto",
    fetch: Annotated[bool, typer.Option("--fetch", help="Download the weights that are not cached.")] = False,
    plugins: arguments.Plugins = None,
) -> None:
    """Check each network and metric on a device against the CPU, with throughput. Exits with 1 if one differs."""
    arguments.add_plugins(plugins)
    has_failed = False
    with suppress_result_warnings():  # they describe the examples
        for finding in run_checks(device, cast(Any, precision), fetches_weights=fetch):
            print(escape_control_characters(f"{finding.status:8} {finding.subject}: {finding.detail}"), flush=True)
            has_failed |= finding.status == "FAILED"
    raise typer.Exit(has_failed)
