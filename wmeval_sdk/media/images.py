"""Reading image files, and listing a directory in natural order."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from wmeval_sdk.arrays import Array
from wmeval_sdk.errors import UserError
from wmeval_sdk.media.limits import check_size

type Frame = NDArray[np.uint8]
"""A uint8 (H, W, 3) RGB image."""

IMAGE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff"})


def get_natural_sort_key(name: str) -> tuple[list[Any], str]:
    """Return a case-insensitive sort key for `name` that compares digits as numbers, so 2 precedes 10."""
    tokens = re.split(r"([0-9]+)", name.lower())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], name


def list_visible_entries(directory: Path) -> list[os.DirEntry[str]]:
    """List a directory's entries in natural order, without hidden ones."""
    try:
        with os.scandir(directory) as iterator:
            entries = [entry for entry in iterator if not entry.name.startswith(".")]
    except OSError as error:
        raise UserError(f"Cannot list {directory}: {error.strerror}. Check the path and its permissions.") from error
    return sorted(entries, key=lambda entry: get_natural_sort_key(entry.name))


def visible_files(directory: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[Path]:
    """List a directory's files in natural order, without hidden ones.

    Args:
        directory: The directory, which is not searched recursively.
        suffixes: The lower-case suffixes to include, such as `.png`, matched in any letter case. Defaults to those of
            images.

    Raises:
        UserError: If the directory cannot be listed.
    """
    paths = (directory / entry.name for entry in list_visible_entries(directory))
    return [path for path in paths if path.suffix.lower() in suffixes]


@contextlib.contextmanager
def _open_image(path: Path | BinaryIO) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            check_size(image.height, image.width, path)
            # A camera's JPEG (MPO) may carry a preview or a depth map as a second frame.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise UserError(
                    f"{path} is an animation and not one frame. Save it as mp4, or as a directory of frames."
                )
            yield image
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} is above the limit of 8192x8192 pixels. Scale it down.") from error
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing. Restore it from the download.") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"{path} is not a readable image ({error}). Replace it with an intact copy.") from error


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the (H, W) of `read_image`'s result, from the header where the format allows."""
    with _open_image(path) as image:
        # Pillow has already applied a TIFF's orientation to its size.
        is_transposed = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.width, image.height) if is_transposed else (image.height, image.width)


def read_image(path: Path | BinaryIO) -> Frame:
    """Decode an image file to RGB. Its EXIF orientation is applied, and alpha is dropped.

    Args:
        path: A still image with 8 or 16 bits per channel, as a path or an open file.

    Returns:
        uint8 (H, W, 3).

    Raises:
        UserError: If the file is missing, unreadable, animated or above the size limit.
    """
    with _open_image(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "F":
            raise UserError(f"{path} contains floats of an unknown range. Save it with 8 or 16 bits per channel.")
        if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip and not scale
            return np.repeat((np.asarray(image) >> 8).astype(np.uint8)[..., None], 3, axis=-1)
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def read_mask(path: Path) -> Array:
    """Read the values that an image file stores, without converting them to colours.

    Args:
        path: A greyscale or palette image, or a colour image with equal channels.

    Returns:
        (H, W) grey levels, palette indices or 16-bit values, in the file's dtype.

    Raises:
        UserError: If the file is unreadable, or its colour channels differ.
    """
    with _open_image(path) as image:
        values = np.asarray(image)
    if values.ndim == 2:
        return values.astype(np.uint8) if values.dtype == bool else values
    if values.shape[-1] > 2 and (values[..., :3] != values[..., :1]).any():
        raise UserError(f"{path} holds colours and not one value per pixel. Save it as a grey or palette PNG.")
    return np.ascontiguousarray(values[..., 0])
