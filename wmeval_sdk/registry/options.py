"""Validation of a part's options, and parsing of those from the command line."""

import annotationlib
import functools
import inspect
import operator
import tomllib
import types
import typing
from annotationlib import Format, ForwardRef
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs

from wmeval_sdk.errors import UserError, unknown
lazy from wmeval_sdk.storage.introspection import find_modules


class CommandLineValue(str):
    """The unparsed value of `--set`, which may represent a number, a list, a table or None."""


def _list_interpretations(value: Any) -> list[Any]:
    """List the values that `value` may represent, in order of preference."""
    if not isinstance(value, CommandLineValue):
        return [value]
    text = str(value)
    keywords = {"none": None, "null": None, "true": True, "false": False}
    if text.lower() in keywords:
        return [keywords[text.lower()], text]
    for literal in (text, f"[{text}]"):
        try:
            parsed = tomllib.loads(f"value = {literal}")["value"]
        except tomllib.TOMLDecodeError, RecursionError:
            continue
        return [parsed, [parsed], text]
    return [text, [word.strip() for word in text.split(",")]]


def _expand_alias(annotation: Any) -> Any:
    """Replace a `type` alias by its value, also inside a union."""
    if isinstance(annotation, typing.TypeAliasType):
        return _expand_alias(annotationlib.call_evaluate_function(annotation.evaluate_value, Format.FORWARDREF))
    if isinstance(annotation, typing.Union):  # type: ignore[arg-type]
        return functools.reduce(operator.or_, map(_expand_alias, typing.get_args(annotation)))
    return annotation


def _convert_value(annotation: Any, value: Any) -> Any:
    """Convert `value` to the annotated type without truncation or truthiness, either of which could change a score."""
    annotation = _expand_alias(annotation)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Union:
        return _convert_first_match(arguments, [value])
    if origin is typing.Literal and value in arguments:
        return value
    if origin is tuple and not isinstance(value, str | Mapping):
        items = list(value)
        item_types = arguments[:1] * len(items) if arguments[-1] is ... else arguments
        return tuple(_convert_value(item_type, item) for item_type, item in zip(item_types, items, strict=True))
    if annotation is Path:
        return Path(value).expanduser()
    if annotation in (int, float) and not isinstance(value, bool | str) and annotation(value) == value:
        return annotation(value)
    if annotation in (str, bool, type(None)) and isinstance(value, annotation):
        return value
    if annotation in (int, float, str, bool, type(None)) or origin in (tuple, typing.Literal):
        raise TypeError
    is_record = isinstance(annotation, type) and attrs.has(annotation) and not hasattr(annotation, "kind")
    if is_record and isinstance(value, Mapping):
        return construct_with_options(annotation, value, annotation.__name__)
    if (is_record or origin in (Mapping, dict)) and isinstance(value, int | float | list):
        raise TypeError
    return value


def _convert_first_match(annotations: tuple[Any, ...], values: list[Any]) -> Any:
    """Return the first of `values` that converts to one of `annotations`, or raise `TypeError`."""
    for value in values:
        for annotation in annotations:
            try:
                return _convert_value(annotation, value)
            except TypeError, ValueError, OverflowError:
                continue
    raise TypeError


def _get_parameters(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the parameters of `factory`. An annotation that only a type checker can resolve stays a `ForwardRef`."""
    function = factory.__init__ if isinstance(factory, type) else factory  # type: ignore[misc]
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    namespace = getattr(inspect.unwrap(function), "__globals__", {})

    def resolve_annotation(annotation: Any) -> Any:
        source = annotation.__forward_arg__ if isinstance(annotation, ForwardRef) else annotation
        if not isinstance(source, str):
            return annotation
        return ForwardRef(source).evaluate(globals=namespace, format=Format.FORWARDREF)

    parameters = list(signature.parameters.values())[isinstance(factory, type) :]
    return {item.name: item.replace(annotation=resolve_annotation(item.annotation)) for item in parameters}


def construct_with_options[T](factory: Callable[..., T], options: Mapping[str, Any], label: str) -> T:
    """Call `factory` with validated options. A dotted key sets a nested part's option; errors name `label`."""
    parameters = _get_parameters(factory)
    if getattr(factory, "kind", None) == "metric" and "name" in options and "name" not in parameters:
        options = dict(options)
        alias = str(options.pop("name"))
        metric: Any = construct_with_options(factory, options, label)
        metric.set_alias(alias)
        return metric
    accepts_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    arguments = {}
    nested: dict[str, dict[str, Any]] = {}
    for key, value in options.items():
        name, _, nested_key = key.partition(".")
        if name not in parameters and not accepts_any_keyword:
            raise unknown(f"option of {label}:", name, parameters)
        if nested_key:
            nested.setdefault(name, {})[nested_key] = value
            continue
        annotation = parameters[name].annotation if name in parameters else Any
        try:
            arguments[name] = _convert_first_match((annotation,), _list_interpretations(value))
        except TypeError:
            expected = inspect.formatannotation(_expand_alias(annotation)).replace("pathlib.", "")
            raise UserError(f"The option {name} of {label} takes {expected}, not {value!r}.") from None
    for name, parameter in parameters.items():
        variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if parameter.default is parameter.empty and not variadic and name not in arguments:
            raise UserError(f"The option `{name}` of {label} is required and has no default. Set it.")
    try:
        instance = factory(**arguments)
    except ValueError as error:
        raise UserError(f"Bad option for {label}: {error.args[0] if error.args else error}") from error
    if not nested:
        return instance
    return factory(**arguments | {name: replace_options(getattr(instance, name), nested[name]) for name in nested})


def replace_options[T](part: T, options: Mapping[str, Any]) -> T:
    """Return a copy of a part or an attrs record with `options` replaced."""
    if hasattr(part, "options"):
        option_module_ids = [
            id(network)
            for value in part.options().values()
            for network in find_modules(types.SimpleNamespace(value=value)).values()
        ]
        if internal_modules := [
            name for name, network in find_modules(part).items() if id(network) not in option_module_ids
        ]:
            raise UserError(
                f"Setting {', '.join(options)} would rebuild {type(part).__name__} without the weights in "
                f"`{internal_modules[0]}`. Pass the option to its constructor."
            )
        return construct_with_options(type(part), {**part.options(), **options}, getattr(part, "name"))  # noqa: B009
    if attrs.has(type(part)):
        fields = attrs.asdict(part, recurse=False)  # type: ignore[arg-type]
        return construct_with_options(type(part), {**fields, **options}, type(part).__name__)
    raise UserError(f"Cannot set {', '.join(options)} on {part!r}, which has no options.")
