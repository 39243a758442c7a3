"""A streaming JSON parser. ijson is not used because it rejects NaN, which Python writes for a missing value."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from wmeval_plugins.driving.readers import files
from wmeval_plugins.driving.readers.chunked_input import Member, to_float_array
from wmeval_plugins.driving.readers.csv_table import open_text

_BUFFER_SIZE = 1 << 20
_NOT_SPACE = re.compile(r"[^ \t\n\r]")
_LIST_OF_LISTS = re.compile(r"\[\s*\[")


class _JsonScanner:
    """A buffer over a JSON file, with an offset into it."""

    def __init__(self, file: IO[str], decoder: json.JSONDecoder) -> None:
        self._file, self._decoder = file, decoder
        self._text, self._offset = "", 0

    def _fill_buffer(self) -> bool:
        chunk = self._file.read(max(_BUFFER_SIZE, 3 * (len(self._text) - self._offset)))
        self._text, self._offset = self._text[self._offset :] + chunk, 0
        return bool(chunk)

    def peek(self) -> str:
        """Skip whitespace and return the next character, or an empty string at the end of the file."""
        while not (match := _NOT_SPACE.search(self._text, self._offset)):
            if not self._fill_buffer():
                return ""
        self._offset = match.start()
        return match[0]

    def expect(self, *delimiters: str) -> str:
        """Consume and return the next character, which must be one of `delimiters`."""
        if (delimiter := self.peek()) not in delimiters:
            raise json.JSONDecodeError(f"Expecting {' or '.join(delimiters)}", self._text, self._offset)
        self._offset += 1
        return delimiter

    def _parse_value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._offset)
            except json.JSONDecodeError:
                if not self._fill_buffer():
                    raise
                continue
            length = end - self._offset
            if end + len("e-") < len(self._text) or not self._fill_buffer():  # a number may be incomplete
                self._offset += length
                return value

    def iter_members(self, array_keys: Collection[str]) -> Iterator[Member]:
        """Yield the members of the list or object that starts at the offset."""
        closing = "]" if self.expect("[", "{") == "[" else "}"
        delimiter = self.expect(closing) if self.peek() == closing else ","
        while delimiter == ",":
            key = None
            if closing == "}":
                key = self._parse_value() if self.peek() == '"' else self.expect('"')
                self.expect(":")
            if key in array_keys and self.peek() and _LIST_OF_LISTS.match(self._text, self._offset):
                yield key, [to_float_array(entry) for _, entry in self.iter_members(())]
            else:
                yield key, self._parse_value()
            delimiter = self.expect(",", closing)


def iter_json_members(path: Path, array_keys: Collection[str] = (), *, check_keys: bool = True) -> Iterator[Member]:
    """Yield the members of a file's top-level list or object, parsing one at a time.

    Args:
        path: The file.
        array_keys: Keys whose value, if it is a list of lists, is returned as a list of float64 arrays.
        check_keys: Whether a duplicate key in a nested object is an error.
    """
    with files.translate_format_errors("driving data in JSON", path), open_text(path) as file:
        scanner = _JsonScanner(file, files.create_json_decoder(path, check_keys=check_keys))
        try:
            yield from scanner.iter_members(array_keys)
            scanner.expect("")
        except json.JSONDecodeError, RecursionError:
            files.read_json(path)  # raises an error with the line number, which the scanner does not track
            raise
