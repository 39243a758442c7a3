"""Values in the elements of a CommonRoad file. Each function raises `ValueError` for one that is malformed."""

import math
from collections.abc import Mapping
from xml.etree.ElementTree import Element

import numpy as np

from wmeval_sdk.arrays import Array


def parse_float(text: str | None, description: str) -> float:
    """Parse the finite number in `text`, which `description` names in an error."""
    if text is None:
        raise ValueError(f"{description} is missing")
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{description} is {value}")
    return value


def get_child(element: Element, tag: str) -> Element:
    """Return the first child of `element` with `tag`."""
    if (child := element.find(tag)) is None:
        raise ValueError(f"<{element.tag}> {element.get('id', '')} has no <{tag}>".replace("  ", " "))
    return child


def read_number(element: Element, tag: str, default: float | None = None) -> float:
    """Read the number in the child `tag`: its text, its `exact` value, or the midpoint of its interval."""
    if default is not None and element.find(tag) is None:
        return default
    child = get_child(element, tag)
    texts = [part.text for part in child] or [child.text]
    return sum(parse_float(text, f"<{tag}>") for text in texts) / len(texts)


def get_text(element: Element, tag: str) -> str:
    """Return the stripped text of the child with `tag`, or an empty string."""
    return element.findtext(tag, "").strip()


def read_point(point: Element) -> tuple[float, float]:
    """Return x and y of `point`."""
    return parse_float(point.findtext("x"), "<x>"), parse_float(point.findtext("y"), "<y>")


def read_points(element: Element) -> Array:
    """Return the (P, 2) points among the children of `element`."""
    return np.array([read_point(point) for point in element.findall("point")]).reshape(-1, 2)


def read_references(element: Element, path: str) -> tuple[str, ...]:
    """Return the distinct ids that the elements at `path` refer to."""
    return tuple(dict.fromkeys(child.get("ref", "") for child in element.findall(path)))


def get_value[T](values: Mapping[str, T], key: str, description: str) -> T:
    """Return `values[key]`, where `description` names the key in an error."""
    if key not in values:
        raise ValueError(f"the {description} '{key}' is unknown")
    return values[key]


def index_by_id(elements: list[Element]) -> dict[str, Element]:
    """Return `elements` by their unique ids."""
    elements_by_id: dict[str, Element] = {}
    for element in elements:
        if elements_by_id.setdefault(element.get("id", ""), element) is not element:
            raise ValueError(f"the id '{element.get('id', '')}' is used twice")
    return elements_by_id
