"""Detecting a truncated video file from its container's structure."""

import os
from pathlib import Path
from typing import BinaryIO


def _read_integer(file: BinaryIO, size: int) -> int:
    return int.from_bytes(file.read(size))


def _find_matroska_end(file: BinaryIO) -> int:
    """Return the offset at which the segment ends, or 0 if its size is not stated."""
    for _ in ("header", "segment"):
        file.seek(4, os.SEEK_CUR)
        first_byte = _read_integer(file, 1)
        extra_byte_count = 8 - first_byte.bit_length()
        marker = 1 << 7 * (extra_byte_count + 1)
        size = (first_byte << 8 * extra_byte_count | _read_integer(file, extra_byte_count)) ^ marker
        if not first_byte or size == marker - 1:  # written as a stream, with no size
            return 0
        file.seek(size, os.SEEK_CUR)
    return file.tell()


def _find_mp4_end(file: BinaryIO, file_size: int) -> int:
    """Return the offset at which the last top-level box ends."""
    start = 0
    while start + 8 <= file_size:
        file.seek(start)
        size, box_type = _read_integer(file, 4), file.read(4)
        size = _read_integer(file, 8) if size == 1 else size
        if size < 8 or (start + size > file_size and box_type not in (b"mdat", b"moov", b"moof")):
            break  # a box that runs to the end of the file, or a camera's trailer
        start += size
    return start


def is_truncated(path: Path, format_name: str) -> bool:
    """Return whether a file is shorter than its container states. FFmpeg would silently decode fewer frames."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        if format_name == "gif":
            file.seek(max(file_size - 4096, 0))
            return not file.read().rstrip(b"\0\r\n").endswith(b"\0;")
        if format_name == "avi":
            return int.from_bytes(file.read(8)[4:], "little") + 8 > file_size
        return (_find_matroska_end(file) if "matroska" in format_name else _find_mp4_end(file, file_size)) > file_size
