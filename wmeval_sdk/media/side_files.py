"""Finding the files beside a video that store its actions, states and prompt."""

import contextlib
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from wmeval_sdk.errors import UserError
from wmeval_sdk.media.array_files import ArrayFile, read_shapes
from wmeval_sdk.media.condition_files import ArrayMember, SideFiles
from wmeval_sdk.media.conditions import CONDITION_ALIASES
from wmeval_sdk.media.images import list_visible_entries

_VECTOR_SUFFIXES = (".npy", ".csv", ".json")
_SUFFIXES = {"actions": _VECTOR_SUFFIXES, "states": _VECTOR_SUFFIXES, "prompt": (".txt",)}
_LABELS = {
    "actions": ("actions", "action"),
    "states": ("states", "state"),
    "prompt": ("prompt", "prompts", "caption", "captions", "metas"),
}
"""The word in the name of a side file, or of its directory."""
_VECTOR_FILE = re.compile(r"(.*[._-])?(action|state)s?\.npy", re.IGNORECASE)


def is_vector_file(path: Path) -> bool:
    """Return whether `path` is an npy side file, and not a video with a similar name."""
    return bool(_VECTOR_FILE.fullmatch(path.name)) and all(len(shape) < 3 for shape in read_shapes(path).values())


def find_array_members(file: ArrayFile, index: int | None) -> dict[str, Any]:
    """Return the actions and states that an npz or torch file stores beside the frames of its video `index`."""
    if not file.member:
        return {}
    shapes = read_shapes(file.path)
    members = {(member.member or "").removesuffix(".npy").lower(): member for member in shapes if member != file}
    return {
        name: ArrayMember(members[key], index)
        for name in ("actions", "states")
        for key in reversed(CONDITION_ALIASES[name])
        if key in members and (index is None or shapes[members[key]][:1] == shapes[file][:1])
    }


class SideFileIndex:
    """Finds side files in any letter case, and lists each directory once."""

    def __init__(self) -> None:
        self._entries: dict[Path, dict[str, list[Path]]] = {}

    def _list_entries(self, directory: Path) -> dict[str, list[Path]]:
        """Return the paths in `directory` by lower-case name."""
        if directory not in self._entries:
            entries = self._entries[directory] = defaultdict(list)
            with contextlib.suppress(UserError):  # a directory outside the data need not be listable
                for entry in list_visible_entries(directory):
                    entries[entry.name.lower()].append(directory / entry.name)
        return self._entries[directory]

    def find_files(self, path: Path, video_directory: Path | None) -> dict[str, SideFiles]:
        """Return the side files of a video by condition name.

        Args:
            path: The video's absolute path, without its suffix.
            video_directory: The directory that contains this video and no other, if there is one.
        """
        stem, neighbours = path.name.lower(), self._list_entries(path.parent)
        contents = self._list_entries(video_directory) if video_directory else {}
        siblings = self._list_entries(path.parents[1]) if path.parent.name.lower() in ("videos", "frames") else {}
        files = {}
        for name, labels in _LABELS.items():
            candidates = [(neighbours, stem)] if name == "prompt" else []
            for label in labels:
                candidates += [(neighbours, stem + separator + label) for separator in "._-"]
                candidates += [(contents, label), *((self._list_entries(d), stem) for d in siblings.get(label, ()))]
            paths = {
                match
                for entries, file_stem in candidates
                for suffix in _SUFFIXES[name]
                for match in entries.get(file_stem + suffix, ())
            }
            if paths:
                files[name] = SideFiles(sorted(paths))
        return files
