"""Construction of parts from a registered name, a class, an instance or `FILE.py:OBJECT`."""

# attrs evaluates the annotations of a converter, so those that name a contract are quoted.
# ruff: noqa: UP037

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from wmeval_sdk.errors import UserError, unknown
from wmeval_sdk.registry.discovery import find_entry, import_file
from wmeval_sdk.registry.options import construct_with_options, replace_options

if TYPE_CHECKING:
    from wmeval_sdk import Dataset, Extractor, Metric, ModelAdapter, Task


def resolve_reference(kind: str, name: str) -> Any:
    """Return the object that a registered name or `FILE.py:OBJECT` refers to."""
    file, _, attribute = name.rpartition(":")
    if name.endswith(".py"):
        raise UserError(f"{name} names a file and no {kind}. Write it as {name}:OBJECT.")
    if not file.endswith(".py"):
        return find_entry(kind, name).load()
    members = vars(import_file(Path(file).expanduser()))
    if attribute not in members:
        raise unknown(f"object in {file}:", attribute, [key for key in members if not key.startswith("_")])
    return members[attribute]


def build_part(kind: str, source: Any, options: Mapping[str, Any]) -> Any:
    """Build a part of `kind` from `source`, with `options` applied."""
    if isinstance(source, Mapping):  # a table of a recipe file, which must not be able to name code to run
        options = {key: value for key, value in source.items() if key != "use"} | dict(options)
        return construct_with_options(find_entry(kind, str(source.get("use"))).load(), options, source["use"])
    part = resolve_reference(kind, source) if isinstance(source, str) else source
    if getattr(part, "kind", None) != kind:
        base = "an adapter class such as wm.PixelAdapter" if kind == "adapter" else f"wm.{kind.title()}"
        label = source if isinstance(source, str) else getattr(source, "__name__", type(source).__name__)
        raise UserError(f"{label} is not a wmeval {kind}. Wrap it in a subclass of {base}.")
    if isinstance(part, type):
        return construct_with_options(part, options, source if isinstance(source, str) else part.__name__)
    return replace_options(part, options) if options else part


def dataset(source: Any, /, **options: Any) -> "Dataset":
    """Build a dataset, as in `wm.dataset("vspw", root="/data/VSPW")`.

    Args:
        source: A registered name, `FILE.py:OBJECT`, or a subclass or an instance of `Dataset`.
        **options: Constructor arguments, checked against their annotations. An instance is rebuilt with them.

    Raises:
        UserError: If the name or an option is unknown, or a value is invalid.
    """
    return cast("Dataset", build_part("dataset", source, options))


def task(source: Any, /, **options: Any) -> "Task":
    """Build a task, as in `wm.task("segmentation", stride=200)`.

    Args:
        source: A registered name, `FILE.py:OBJECT`, or a subclass or an instance of `Task`.
        **options: Constructor arguments, checked against their annotations. An instance is rebuilt with them.

    Raises:
        UserError: If the name or an option is unknown, or a value is invalid.
    """
    return cast("Task", build_part("task", source, options))


def metric(source: Any, /, **options: Any) -> "Metric":
    """Build a metric, as in `wm.metric("miou", rule="union")`.

    Args:
        source: A registered name, `FILE.py:OBJECT`, or a subclass or an instance of `Metric`.
        **options: Constructor arguments, checked against their annotations. An instance is rebuilt with them. Every
            metric also takes `name`, the key of its scores, so that two configurations can share a recipe.

    Raises:
        UserError: If the name or an option is unknown, or a value is invalid.
    """
    return cast("Metric", build_part("metric", source, options))


def adapter(source: Any, /, **options: Any) -> "ModelAdapter":
    """Build a model adapter without loading its weights, as in `wm.adapter("vjepa", checkpoint=path)`.

    Args:
        source: A registered name, `FILE.py:OBJECT`, or a subclass or an instance of `ModelAdapter`.
        **options: Constructor arguments, checked against their annotations. An instance is rebuilt with them.

    Raises:
        UserError: If the name or an option is unknown, or a value is invalid.
    """
    return cast("ModelAdapter", build_part("adapter", source, options))


def extractor(source: Any, /, **options: Any) -> "Extractor":
    """Build an extractor without loading its weights, as in `wm.extractor("dinov2", size="small")`.

    Args:
        source: A registered name, `FILE.py:OBJECT`, or a subclass or an instance of `Extractor`.
        **options: Constructor arguments, checked against their annotations. An instance is rebuilt with them.

    Raises:
        UserError: If the name or an option is unknown, or a value is invalid.
    """
    return cast("Extractor", build_part("extractor", source, options))
