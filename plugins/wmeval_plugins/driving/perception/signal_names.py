"""Encodes a traffic light's signal, a set of colours and arrows, as a bit mask."""

import functools
import re

_COLOURS = ("red", "yellow", "green", "off")
_WORDS = (*_COLOURS, "left", "straight", "right")
_SYNONYMS = {
    "amber": "yellow",
    "warning": "yellow",
    "stop": "red",
    "go": "green",
    "forward": "straight",
    "up": "straight",
}
_IGNORED_WORDS = {"arrow", "light"}
NO_SIGNAL = 0


@functools.lru_cache(4096)
def parse_signal(text: str | None) -> int:
    """Return a bit mask with one bit per word. `Green left arrow`, `left-green` and `GreenLeft` are equal."""
    text = (text or "").strip()
    if text.lower() in ("", "none", "unknown"):
        return NO_SIGNAL
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()
    words = {_SYNONYMS.get(word, word) for word in re.findall(r"[^\s_+/,()-]+", spaced)} - _IGNORED_WORDS
    if not words <= set(_WORDS) or not words & set(_COLOURS):
        raise ValueError(
            f"'{text}' is not a signal. Name a colour (red, yellow, green or off) and any arrows "
            "(left, straight, right), as in green_left."
        )
    return sum(1 << _WORDS.index(word) for word in words)


@functools.cache
def format_signal(code: int) -> str:
    """Return the canonical name of `code`, such as `red_yellow` or `green_left`, or `none` for `NO_SIGNAL`."""
    return "_".join(word for bit, word in enumerate(_WORDS) if code >> bit & 1) or "none"
