"""The base class of everything that a plugin registers."""

import inspect
import re
from annotationlib import Format
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import attrs

from wmeval_sdk.registry.discovery import get_registered_name
from wmeval_sdk.storage.weights import Weights
lazy from wmeval_sdk.storage.digests import describe_part

if TYPE_CHECKING:
    overridable = property
else:

    class overridable:  # noqa: N801 (a decorator, like `property`)
        """A property that a subclass may replace with a class or instance attribute."""

        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self.compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, part: Any, owner: type | None = None) -> Any:
            return self if part is None else self.compute(part)


class Part:
    """A dataset, task, metric, adapter or extractor. Its options are its constructor's arguments."""

    kind: ClassVar[str]
    version: ClassVar[int] = 1
    """Increment it whenever a score can change: runs of different versions are neither resumed nor compared."""
    model_options: ClassVar[tuple[str, ...]] = ()
    """Options of a task or a metric that describe the model. Runs that differ in them can be compared."""
    incidental: ClassVar[tuple[str, ...]] = ()
    """Options that are excluded from the run's identity because they cannot change a score, such as a timeout."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:  # noqa: D102
        part = super().__new__(cls)
        part.__dict__["_arguments"] = args, kwargs
        return part

    def __init__(self) -> None:
        super().__init__()

    @overridable
    def name(self) -> str:
        """The registered name, or else one derived from the class name."""
        separator = "_" if self.kind == "metric" else "-"
        class_name = re.sub(r"(?:(?<![a-z])m|M)IoU", "Miou", type(self).__name__).replace("IoU", "Iou")
        derived_name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", separator, class_name).lower()
        return get_registered_name(self.kind, type(self)) or derived_name

    def options(self) -> dict[str, Any]:
        """Return the constructor arguments that rebuild this part, including defaults."""
        owner = next(base for base in type(self).__mro__ if "__init__" in vars(base))
        if "__attrs_attrs__" in vars(owner):
            return {field.alias: getattr(self, field.name) for field in attrs.fields(owner) if field.init}
        args, kwargs = self.__dict__["_arguments"]
        signature = inspect.signature(vars(owner)["__init__"], annotation_format=Format.FORWARDREF)
        bound = signature.bind_partial(self, *args, **kwargs)
        bound.apply_defaults()
        options = dict(list(bound.arguments.items())[1:])
        for parameter in signature.parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                options |= options.pop(parameter.name)
        return options

    def __wmeval_describe__(self) -> dict[str, Any]:
        """Return what identifies this part, for `storage.describe`."""
        return describe_part(self)

    def required_weights(self) -> Iterable[Weights]:
        """List the files to fetch before a run: by default, each `Weights` among the options and attributes."""
        class_attributes = [value for base in type(self).__mro__ for value in vars(base).values()]
        for value in (*self.options().values(), *class_attributes, *vars(self).values()):
            if isinstance(value, Weights):
                yield value
            elif isinstance(value, Part):
                yield from value.required_weights()
