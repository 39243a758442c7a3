"""InfLevel-lab: `PROPERTY/CAMERA__PROPERTY__COVER__OBJECT__TRIAL[__DIRECTION].mp4`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import override

import attrs

import wmeval_sdk as wm
from wmeval_plugins.forecasting.intuitive_physics.scenes import Pair, SampledVideo, Scene
from wmeval_sdk.media import Video, find_videos

_TRIALS = {
    "continuity": {"vv": "vi", "ii": "iv"},
    "gravity": {"ui": "uv", "cv": "ci"},
    "solidity": {"ui": "uv", "cv": "ci"},
}
"""By property, the impossible trial that matches each possible one."""
_LAST_PRIMING_FRAMES = {"continuity": 329, "gravity": 164, "solidity": 164}
_LAST_PRIMING_FRAMES_BY_COVER = {
    ("continuity", "pinkcup"): {"v": 331, "i": 331},
    ("gravity", "bigbluecup"): {"c": 174},
    ("gravity", "blackbowl"): {"c": 174},
    ("gravity", "bigtealcup"): {"u": 159},
    ("gravity", "darkbluebowl"): {"c": 170, "u": 172},
    ("gravity", "pinkbowl"): {"u": 194},
    ("solidity", "pot1"): {"c": 182, "u": 167},
    ("solidity", "pot2"): {"c": 166},
    ("solidity", "pot7"): {"c": 169, "u": 166},
}
"""The exceptions, by the trial's first letter. The download has neither table; they are jepa-intuitive-physics's."""
_NAME = re.compile(rf"({'|'.join(_TRIALS)})/(\w+?)__\1__(\w+?)__(\w+?)__([a-z]{{2}})(__LR|__RL)?")


@attrs.frozen(eq=False, kw_only=True)
class InfLevelScene(Scene):
    """The trials of one camera, cover and object.

    Attributes:
        names: The name of each trial's video.
        cover: The cover, which determines the length of the priming segment.
    """

    names: Mapping[str, str]
    cover: str

    @override
    def list_pairs(self, frame_step: int) -> Iterator[Pair | wm.Skip]:
        property_name, videos = self.tags["property"], {**self.possible, **self.impossible}
        exceptions = _LAST_PRIMING_FRAMES_BY_COVER.get((property_name, self.cover), {})
        for trials in _TRIALS[property_name].items():
            names = [self.names[trial] for trial in trials if trial in self.names]
            if len(names) < 2:
                yield from (wm.Skip(name, "the other video of the pair is not in the data") for name in names)
                continue
            priming_length = exceptions.get(trials[0][0], _LAST_PRIMING_FRAMES[property_name]) + 1
            lengths = {name: len(videos[name]) for name in names}
            shortest = min(lengths.values())  # the longer video loses leading frames, which aligns the ends
            yield Pair(*(
                SampledVideo(name, videos[name], range(priming_length + length - shortest, length, frame_step))
                for name, length in lengths.items()
            ))  # fmt: skip


def read_inflevel(root: Path) -> Iterator[Scene]:
    """List the scenes under `root`, which contains a directory for each property."""
    videos: dict[str, Video] = find_videos({name: root / name for name in _TRIALS if (root / name).is_dir()})
    groups: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    with wm.ErrorCollector() as errors:
        for name in sorted(videos):
            match = _NAME.fullmatch(name)
            if match and any(match[5] in trials for trials in _TRIALS[match[1]].items()):
                groups[*match.group(1, 2, 3, 4), match[6] or ""][match[5]] = name
            else:
                errors.add(f"{root / name} is not named CAMERA__PROPERTY__COVER__OBJECT__TRIAL. Rename or remove it.")
    for (property_name, camera, cover, object_name, direction), names in groups.items():
        trials = _TRIALS[property_name]
        yield InfLevelScene(
            f"{property_name}/{camera}__{cover}__{object_name}{direction}",
            tags={"property": property_name, "camera": camera},
            possible={name: videos[name] for trial, name in names.items() if trial in trials},
            impossible={name: videos[name] for trial, name in names.items() if trial not in trials},
            names=names,
            cover=cover,
        )
