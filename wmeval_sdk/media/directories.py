"""Selecting and naming the videos under a directory. Every ignored file is reported."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import attrs

from wmeval_sdk.errors import ErrorCollector, UserError, first_few
from wmeval_sdk.media.array_files import ARRAY_SUFFIXES
from wmeval_sdk.media.containers import VIDEO_SUFFIXES, VideoFile
from wmeval_sdk.media.frame_names import FrameGroup, group_frames
from wmeval_sdk.media.images import IMAGE_SUFFIXES, list_visible_entries
from wmeval_sdk.media.lerobot_metadata import is_lerobot_directory
from wmeval_sdk.media.limits import MAX_NESTING
from wmeval_sdk.media.side_files import is_vector_file

_UNSUPPORTED_VIDEO_SUFFIXES = frozenset({
    ".3gp", ".apng", ".asf", ".flv", ".h264", ".h265", ".hevc", ".ivf", ".m2ts", ".m2v", ".mjpeg", ".mpeg", ".mpg",
    ".mts", ".mxf", ".ogv", ".qt", ".ts", ".vob", ".wmv", ".y4m", ".yuv",
})  # fmt: skip
_UNSUPPORTED_DATA_SUFFIXES = frozenset({
    ".avif", ".exr", ".h5", ".hdf5", ".heic", ".jp2", ".jxl", ".mat", ".pgm", ".pickle", ".pkl", ".ppm",
    ".safetensors", ".tar", ".tga", ".zip",
})  # fmt: skip
_COMPANION_WORDS = frozenset({
    "action", "comparison", "concat", "cond", "condition", "conditioning", "context", "depth", "disp", "disparity",
    "flow", "grid", "ground", "gt", "init", "input", "label", "latent", "mask", "normal", "orig", "original", "pose",
    "preview", "real", "ref", "reference", "seg", "target", "thumb", "thumbnail", "true", "truth", "vis",
})  # fmt: skip
"""A name of only these words, in the singular, marks a file that accompanies the output."""
_FORMAT_WORDS = frozenset({"frame", "gif", "image", "img", "video"})
NO_FRAMES_REASON = "array files without frames"
_PREVIEW_REASON = "previews or conditioning files beside the videos"


def join_names(*names: object) -> str:
    """Join the non-empty parts of a video's name."""
    return "/".join(str(name) for name in names if name != "")


def _split_words(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall("[a-z]+", text.lower())} - _FORMAT_WORDS


def _is_companion(entry_name: str, output_words: set[str]) -> bool:
    """Return whether `entry_name` adds only companion words to the words in the names of the outputs."""
    words = _split_words(entry_name) - output_words
    return bool(words) and words <= _COMPANION_WORDS


@attrs.frozen
class Candidate:
    """A file or a sequence of image files that may be a video, or the directory of a LeRobot dataset."""

    name: str
    paths: Sequence[Path]
    frames: FrameGroup | None = None

    @property
    def location(self) -> Path:
        """The file, or the directory of the frames."""
        return self.paths[0].parent if self.frames and len(self.paths) > 1 else self.paths[0]

    @property
    def loss_rank(self) -> int:
        """0 for frames and arrays, 1 for a video file and 2 for a GIF."""
        suffix = self.paths[0].suffix.lower()
        return (suffix in VIDEO_SUFFIXES) + (suffix == ".gif")


class DirectoryScanner:
    """Lists the videos under a directory.

    Attributes:
        ignored: The paths that were not read, by reason.
    """

    def __init__(self, expected_names: Collection[str], errors: ErrorCollector, *, is_image_set: bool) -> None:
        self._expected_names, self._errors, self._is_image_set = frozenset(expected_names), errors, is_image_set
        self._expected_parents = {str(parent) for name in self._expected_names for parent in Path(name).parents}
        self.ignored: dict[str, list[Path]] = defaultdict(list)

    def scan(self, root: Path) -> list[Candidate]:
        """Return the videos under `root`, each once."""
        candidates = self._scan_directory(root, "", ())
        candidates_by_target: dict[Path, Candidate] = {}
        duplicate_ids = set()
        targets = {id(candidate): candidate.paths[0].resolve() for candidate in candidates}
        real_root = root.resolve()

        def get_priority(candidate: Candidate) -> tuple[bool, bool]:
            is_link = targets[id(candidate)] != real_root / candidate.paths[0].relative_to(root)
            return not self._is_expected(candidate), is_link

        for candidate in sorted(candidates, key=get_priority):
            original = candidates_by_target.setdefault(targets[id(candidate)], candidate)
            if original is candidate or self._is_expected(candidate):
                continue
            if [path.resolve() for path in original.paths] == [path.resolve() for path in candidate.paths]:
                duplicate_ids.add(id(candidate))
                self.ignored["links to videos that are already listed"].append(candidate.location)
        return [candidate for candidate in candidates if id(candidate) not in duplicate_ids]

    def _is_expected(self, candidate: Candidate) -> bool:
        return candidate.name in self._expected_names or candidate.name in self._expected_parents

    def _ignore(self, candidates: Sequence[Candidate]) -> None:
        for candidate in candidates:
            self.ignored[_PREVIEW_REASON].append(candidate.paths[0])

    def _list_entries(self, directory: Path) -> Iterator[tuple[Path, bool]]:
        """Yield each supported entry, and whether it is a directory."""
        for entry in list_visible_entries(directory):
            path = directory / entry.name
            suffix = path.suffix.lower()
            if entry.is_symlink() and not path.exists():
                self._errors.add(f"{path} is a broken link. Restore its target, or remove it.")
            elif is_vector_file(path):
                self.ignored[NO_FRAMES_REASON].append(path)
            elif entry.is_dir() or suffix in IMAGE_SUFFIXES or suffix in VIDEO_SUFFIXES or suffix in ARRAY_SUFFIXES:
                yield path, entry.is_dir()
            elif suffix in _UNSUPPORTED_VIDEO_SUFFIXES:
                self._errors.add(f"{path} has an unsupported video format. Convert it to mp4 or mkv, or remove it.")
            elif suffix in _UNSUPPORTED_DATA_SUFFIXES:
                self.ignored["files in a format that is not read"].append(path)

    def _scan_directory(self, directory: Path, name: str, ancestors: tuple[Path, ...]) -> list[Candidate]:
        if len(ancestors) > MAX_NESTING:
            raise UserError(f"{directory} is nested more than {MAX_NESTING} deep, which is the limit. Flatten it.")
        if (target := directory.resolve()) in ancestors:
            raise UserError(f"{directory} is a link to a directory that contains it. Remove the link.")
        if is_lerobot_directory(directory):
            return [Candidate(name, [directory])]
        images: list[Path] = []
        videos: list[Candidate] = []
        for path, is_directory in self._list_entries(directory):
            if is_directory:
                with self._errors.catch():
                    videos += self._scan_directory(path, join_names(name, path.name), (*ancestors, target))
            elif path.suffix.lower() not in IMAGE_SUFFIXES:
                videos.append(Candidate(join_names(name, path.stem), [path]))
            elif self._is_image_set:
                videos.append(Candidate(join_names(name, path.stem), [path], FrameGroup("", "", [path])))
            else:
                images.append(path)
        return self._select_videos(directory, name, images, self._drop_previews(self._drop_companions(name, videos)))

    def _drop_previews(self, videos: list[Candidate]) -> list[Candidate]:
        """Drop `7.gif` beside `7.mp4` and `videos/7.mp4` beside `images/7/`, which are lossier copies of it."""

        def get_identity(video: Candidate) -> tuple[str, ...]:
            return tuple(part for part in video.name.split("/") if part.removesuffix("s") not in _FORMAT_WORDS)

        best_videos: dict[tuple[str, ...], Candidate] = {}
        for video in sorted(videos, key=lambda video: (not self._is_expected(video), video.loss_rank)):
            best_videos.setdefault(get_identity(video), video)

        def is_preview(video: Candidate) -> bool:
            best_video = best_videos[get_identity(video)]
            if video.name == best_video.name:
                return self._is_expected(video) and video.loss_rank > best_video.loss_rank
            return not self._is_expected(video) and video.loss_rank != best_video.loss_rank

        return self._drop(videos, is_preview)

    def _drop_companions(self, name: str, videos: list[Candidate]) -> list[Candidate]:
        """Drop `7_gt.mp4`, `grid.mp4` or `real/` from the directory `name`, unless that name is expected."""
        if not self._expected_names or not videos:
            return videos

        def get_entry_name(video: Candidate) -> str:
            return video.name.removeprefix(name).lstrip("/").partition("/")[0]

        expected_entries = {get_entry_name(video) for video in videos if self._is_expected(video)}
        word_sets = [_split_words(entry) for entry in expected_entries or map(get_entry_name, videos)]
        output_words = set.union(*word_sets) if expected_entries else set.intersection(*word_sets)
        return self._drop(videos, lambda video: _is_companion(get_entry_name(video), output_words))

    def _drop(self, videos: list[Candidate], is_ignored: Callable[[Candidate], bool]) -> list[Candidate]:
        """Drop and report the videos for which `is_ignored` is true, unless that is all of them."""
        if not (outputs := [video for video in videos if not is_ignored(video)]):
            return videos
        self._ignore([video for video in videos if is_ignored(video)])
        return outputs

    def _select_videos(
        self, directory: Path, name: str, images: list[Path], videos: list[Candidate]
    ) -> list[Candidate]:
        """Decide between the `images` of a directory and the `videos` in or under it."""
        video_names = {video.name for video in videos}
        thumbnails = {path for path in images if join_names(name, path.stem) in video_names}
        if thumbnails and len(thumbnails) == len(images):
            self.ignored[_PREVIEW_REASON] += images
            images = []
        groups = group_frames(images) if images else []
        is_sequence = any(group.numbers for group in groups)
        is_one_video = name in self._expected_names
        if videos and not is_sequence and is_one_video and len(videos) == 1 and not self._is_expected(videos[0]):
            self.ignored[_PREVIEW_REASON] += images
            return [attrs.evolve(videos[0], name=name)]
        if not images:
            return videos
        if any(map(self._is_expected, videos)):
            clips = [Candidate(join_names(name, group.key), group.paths, group) for group in groups]
            frame_clips = [clip for clip in clips if clip.name in self._expected_names and len(clip.paths) > 1]
            self._ignore([clip for clip in clips if clip not in frame_clips])
            return self._drop_previews(frame_clips + videos)
        if videos and not (is_sequence and (is_one_video or _are_previews(videos, len(images)))):
            raise UserError(
                f"{directory} contains both images ({first_few((path.name for path in images), 2)}) and videos "
                f"({videos[0].location}), and no expected name selects one. Move one of the two out."
            )
        self._ignore(videos)
        return self._name_clips(directory, name, groups)

    def _name_clips(self, directory: Path, name: str, groups: list[FrameGroup]) -> list[Candidate]:
        """Name the frame groups of one directory: as the directory if there is one, and otherwise by their keys."""
        clips = [Candidate(join_names(name, group.key), group.paths, group) for group in groups]
        # A conditioning image or a contact sheet may be saved beside the numbered frames.
        clips = self._drop(
            clips,
            lambda clip: (
                len(clip.paths) == 1
                and (name in self._expected_names or _is_companion(clip.paths[0].stem, set()))
                and not self._is_expected(clip)
            ),
        )
        if any(clip.name != name and self._is_expected(clip) for clip in clips):
            clips = self._drop_companions(name, clips)
        if len(clips) == 1:
            is_named_by_key = clips[0].name in self._expected_names and name not in self._expected_names
            return clips if is_named_by_key else [attrs.evolve(clips[0], name=name)]
        groups = [clip.frames for clip in clips if clip.frames]
        common_words = set.intersection(*(_split_words(group.key) for group in groups))
        has_streams = len({group.stream for group in groups if group.numbers}) > 1
        has_other_images = name in self._expected_names or any(
            not group.key
            or _is_companion(group.key, common_words)
            or not (group.numbers or re.search("[0-9]$", group.key))
            for group in groups
        )
        if has_streams or (
            has_other_images and not all(clip.name != name and self._is_expected(clip) for clip in clips)
        ):
            raise UserError(
                f"{directory} mixes differently named images ({first_few((clip.paths[0].name for clip in clips), 4)}), "
                "so it is unclear which are the frames of its video. Move each kind into a separate directory."
            )
        return clips


def _are_previews(videos: Sequence[Candidate], frame_count: int) -> bool:
    """Return whether each of `videos` is a video file of `frame_count` frames."""
    return all(video.loss_rank and len(VideoFile(video.location)) == frame_count for video in videos)
