import pytest

from wmeval_sdk.text import escape_control_characters


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\x1b[2Jrain", r"\x1b[2Jrain"),
        ("a\x9b31m\x7f\x00", r"a\x9b31m\x7f\x00"),
        ("\u202eabc\u2066\u200f", r"\u202eabc\u2066\u200f"),
        ("a\r\nb\t\u2028", r"a\r\nb\t\u2028"),
        ("file\udcff", r"file\udcff"),
        ("雨 é ↑ مطر \\ '", "雨 é ↑ مطر \\ '"),
    ],
)
def test_escape_control_characters_returns_printable_text(text, expected):
    assert escape_control_characters(text) == escape_control_characters(expected) == expected


def test_escape_control_characters_can_keep_newlines():
    assert escape_control_characters("a\r\nb\x1b", keep_newlines=True) == "a\\r\nb\\x1b"
