"""KITTI: the raw drives and the annotated depth maps, on the Eigen split or custom lists."""

import functools
import logging
import re
import tomllib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, override

import attrs
import numpy as np
from numpy.typing import NDArray

import wmeval_sdk as wm
from wmeval_plugins.forecasting.clips import Clip, ClipDataset, read_lines
from wmeval_sdk.arrays import Array
from wmeval_sdk.geometry import Size
from wmeval_sdk.media import Frame, ImageSequence, Video, read_mask, visible_files

type Crop = Literal["garg", "garg-inside-kb", "eigen", "none"]
type Split = dict[tuple[str, str], list[int]]
"""Frame numbers, by drive and camera."""

KB_SIZE = (352, 1216)
# The top, bottom, left and right of the scored region, as fractions of the frame.
_GARG_CROP = (0.40810811, 0.99189189, 0.03594771, 0.96405229)
_EIGEN_CROP = (0.3324324, 0.91351351, 0.0359477, 0.96405229)
_DRIVE_PATTERN = r"(?P<drive>\d{4}_\d\d_\d\d_drive_\d{4}_sync)"
_MONODEPTH2_LINE = re.compile(
    rf"(\S*[/\\])?{_DRIVE_PATTERN}[/\\]?\s+(?P<frame>\d+)(\s+(?P<camera>[lr23]))?", re.IGNORECASE
)
_BTS_LINE = re.compile(
    rf"(\S*[/\\])?{_DRIVE_PATTERN}[/\\]image_0(?P<camera>[23])[/\\]data[/\\](?P<frame>\d+)\.\w+(\s.*)?"
)


def apply_kb_crop(image: Array, source: object) -> Array:
    """Return the bottom 352 rows and the central 1216 columns of `image`. `source` names it in an error."""
    top, left = image.shape[0] - KB_SIZE[0], (image.shape[1] - KB_SIZE[1]) // 2
    if min(top, left) < 0:
        raise wm.UserError(f"{source} is smaller than the 352x1216 crop. Use KITTI's files at their original size.")
    return image[top:, left : left + KB_SIZE[1]]


def _mask_outside(depth: NDArray[np.float32], fractions: tuple[float, ...]) -> NDArray[np.float32]:
    top, bottom, left, right = (int(fraction * depth.shape[side // 2]) for side, fraction in enumerate(fractions))
    masked = np.zeros_like(depth)
    masked[top:bottom, left:right] = depth[top:bottom, left:right]
    return masked


def read_depth(path: Path, crop: Crop = "garg") -> NDArray[np.float32]:
    """Read one of KITTI's 16-bit depth maps.

    Args:
        path: The PNG file.
        crop: The region that is scored.

    Returns:
        (352, 1216) Metres after the KB crop, or 0 where the map has no value or `crop` excludes it.
    """
    stored = read_mask(path)
    if stored.dtype == np.uint8:
        raise wm.UserError(f"{path} has 8 bits, and KITTI's depth maps have 16. Download it again.")
    depth = stored.astype(np.float32) / np.float32(256)
    if crop in ("garg", "eigen"):
        depth = _mask_outside(depth, _GARG_CROP if crop == "garg" else _EIGEN_CROP)
    return (
        _mask_outside(apply_kb_crop(depth, path), _GARG_CROP)
        if crop == "garg-inside-kb"
        else apply_kb_crop(depth, path)
    )


def load_eigen_split(split_name: Literal["train", "test"]) -> Split:
    """Return the frames of the Eigen split that have an annotated map."""
    drives = tomllib.loads(Path(__file__).with_name("eigen.toml").read_text(encoding="utf-8"))[split_name]
    return {
        (drive, "image_02"): frames if split_name == "test" else list(range(frames[0], frames[1] + 1))
        for drive, frames in drives.items()
    }


def read_split(path: Path) -> Split:
    """Read a list of frames in monodepth2's or BTS's format."""
    frames: dict[tuple[str, str], set[int]] = {}
    with wm.ErrorCollector() as errors:
        for line in read_lines(path, "Check the path of the list."):
            if match := _MONODEPTH2_LINE.fullmatch(line) or _BTS_LINE.fullmatch(line):
                camera = "image_03" if match["camera"] in ("r", "R", "3") else "image_02"
                frames.setdefault((match["drive"].lower(), camera), set()).add(int(match["frame"]))
            else:
                errors.add(f"{path} has the line {line!r}. Write each as '2011_09_26/2011_09_26_drive_0002_sync 69 l'.")
    return {key: sorted(frames[key]) for key in sorted(frames)}


@attrs.frozen
class _CroppedVideo(Video):
    source: ImageSequence

    @override
    def __len__(self) -> int:
        return len(self.source)

    @property
    @override
    def size(self) -> Size:
        return KB_SIZE

    @override
    def decoders(self, indices: Sequence[int]) -> Iterator[Callable[[], Frame]]:
        def decode_cropped(decode: Callable[[], Frame], index: int) -> Frame:
            return apply_kb_crop(decode(), self.source.paths[index])

        pairs = zip(self.source.decoders(indices), indices, strict=True)
        return (functools.partial(decode_cropped, *pair) for pair in pairs)


@attrs.frozen(eq=False, slots=False, kw_only=True)
class Drive(Clip):
    """One camera of a drive. A frame's index is the number in its file name."""

    maps: Mapping[int, Path]
    crop: Crop

    @override
    def identify_source(self) -> Hashable:
        return self.id.removesuffix("_right")

    @override
    def depth(self, index: int) -> NDArray[np.float32]:
        return read_depth(self.maps[index], self.crop)


@attrs.frozen(kw_only=True)
class Kitti(ClipDataset):
    """KITTI's raw drives with annotated depth, by default on the Eigen split.

    Attributes:
        root: The directory that contains the date directories.
        depth_root: The directory of the depth maps. By default, `root`.
        test_list: A list of frames that replaces the test split, in monodepth2's or BTS's format. A relative path
            may be under `root`.
        train_list: The same, for the training split.
        crop: The region that is scored.
    """

    root: Path | None = None
    depth_root: Path | None = None
    test_list: Path | None = None
    train_list: Path | None = None
    crop: Crop = "garg"

    incidental = ("root", "depth_root", "test_list", "train_list")

    @override
    def episodes(self) -> Iterator[Clip]:
        return self._list_drives(self.test_list, "test", self.crop)

    @override
    def training_clips(self) -> Iterator[Clip]:
        for drive in self._list_drives(self.train_list, "train", "none"):
            if drive.unscorable:
                message = "%d training frames of %s have no depth map, and are excluded."
                logging.getLogger("wmeval").warning(message, len(drive.unscorable), drive.id)
            yield attrs.evolve(drive, targets=sorted(drive.maps))

    def _find_depth_maps(self, drive: str, camera: str) -> dict[int, Path]:
        root = self.depth_root or self.location()
        # The archive's train and val directories are unrelated to the Eigen split. BTS merges them.
        directories = (
            base / subset / drive / "proj_depth" / "groundtruth" / camera
            for base in (root, root / "data_depth_annotated")
            for subset in ("train", "val", "")
        )
        return {number: path for directory in directories for number, path in _index_images(directory).items()}

    def _list_drives(self, list_path: Path | None, split_name: Literal["train", "test"], crop: Crop) -> Iterator[Drive]:
        root = self.location()
        if list_path and not list_path.exists() and (root / list_path).exists():
            list_path = root / list_path
        with wm.ErrorCollector() as errors:
            for (drive, camera), targets in (
                read_split(list_path) if list_path else load_eigen_split(split_name)
            ).items():
                directory = root / drive[:10] / drive / camera / "data"
                images, maps = _index_images(directory), self._find_depth_maps(drive, camera)
                unscorable = {target: "no depth map" for target in targets if target not in maps}
                list_setting = wm.format_setting(f"dataset.{split_name}_list", "FILE")
                remedy = f"or list the available frames with {list_setting}."
                if missing := [target for target in targets if target not in images]:
                    errors.add(f"{directory}/{missing[0]:010}.png is missing. Unpack that drive there, {remedy}")
                elif unscorable and not list_path:
                    errors.add(
                        f"The depth map {drive}/proj_depth/groundtruth/{camera}/{min(unscorable):010}.png is missing. "
                        f"Unpack data_depth_annotated.zip into {self.depth_root or root}, {remedy}"
                    )
                paths = tuple(
                    images.get(number) or directory / f"{number:010}.png" for number in range(targets[-1] + 1)
                )
                yield Drive(
                    drive if camera == "image_02" else f"{drive}_right",
                    tags={"date": drive[:10]},
                    video=_CroppedVideo(ImageSequence(paths)),
                    targets=targets,
                    unscorable=unscorable,
                    maps={target: maps[target] for target in targets if target in maps},
                    crop=crop,
                )


def _index_images(directory: Path) -> dict[int, Path]:
    """Return the images of `directory` by frame number. A PNG takes precedence over a JPEG copy."""
    files = (
        sorted(visible_files(directory), key=lambda path: path.suffix.lower() == ".png") if directory.is_dir() else []
    )
    return {int(path.stem): path for path in files if path.stem.isdecimal()}
