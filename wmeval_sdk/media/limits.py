"""Input limits, well above real use, so that a wrong file is rejected before it exhausts memory."""

from wmeval_sdk.errors import UserError

MAX_PIXELS = 8192 * 8192
MAX_FRAMES = 1_000_000
MAX_SHARED_FRAMES = 20_000_000
"""In a file that concatenates episodes."""
MAX_TEXT_BYTES = 256 << 20
MAX_NESTING = 32
MAX_UNPACKED_BYTES = 32 << 30


def check_size(height: int, width: int, source: object) -> None:
    """Reject a frame of more than `MAX_PIXELS` pixels."""
    if height * width > MAX_PIXELS:
        raise UserError(f"{source} is {height}x{width}, above the limit of 8192x8192 pixels. Scale it down.")


def check_length(frame_count: int, source: object, limit: int | None = None) -> None:
    """Reject a video of more than `limit` frames, by default `MAX_FRAMES`."""
    if frame_count > (limit := limit or MAX_FRAMES):
        raise UserError(f"{source} has more than {limit:,} frames, which is the limit. Split it.")


def check_text_size(byte_count: int, source: object) -> None:
    """Reject a text file of more than `MAX_TEXT_BYTES` bytes."""
    if byte_count > MAX_TEXT_BYTES:
        raise UserError(f"{source} is larger than 256 MiB, which is the limit for a text file. Split it.")


def check_unpacked_size(byte_count: int, source: object) -> None:
    """Reject an archive member of more than `MAX_UNPACKED_BYTES` bytes."""
    if byte_count > MAX_UNPACKED_BYTES:
        raise UserError(f"{source} unpacks to more than 32 GiB, which is the limit. Save it as npy, or split it.")
