"""Escaping of user-supplied text before it is displayed."""

import re

# C0, DEL and C1; bidirectional controls; line and paragraph separators; code points that UTF-8 or XML cannot encode.
_CONTROL_CHARACTER = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def escape_control_characters(text: str, *, keep_newlines: bool = False) -> str:
    r"""Replace each character that could control a terminal or reorder a table with its Python escape sequence.

    Args:
        text: Text that may contain a user's names, tags, paths or messages.
        keep_newlines: Whether line feeds are left as they are, for a message of several lines.

    Returns:
        The text with, for example, ESC as the four characters `\x1b`. Escaping it again changes nothing.
    """
    lines = text.split("\n") if keep_newlines else [text]
    return "\n".join(_CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], line) for line in lines)
