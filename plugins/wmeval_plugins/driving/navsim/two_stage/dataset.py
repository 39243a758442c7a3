"""The groups of a two-stage split, joined with their files in a metric cache."""

import itertools
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, override

import attrs
import yaml

import wmeval_sdk as wm
from wmeval_plugins.driving.navsim import cache
from wmeval_plugins.driving.navsim.dataset import MetricCache, NavsimSample
from wmeval_plugins.driving.navsim.two_stage.maps import locate_map

_MAX_MAPPING_BYTES = 1 << 24
_MAX_GAP_US = 550_000


@attrs.frozen(eq=False)
class TwoStageLog(wm.Episode):
    """The groups of one log."""

    groups: tuple[tuple[NavsimSample, ...], ...]
    """Each has pairs of a scene and the one before it, in turn: first the original pair, then the synthetic ones."""
    map_path: Path


def read_mapping(path: Path) -> list[list[str]]:
    """Return the tokens of each group in a split file of NAVSIM, in the order of `TwoStageLog.groups`."""
    try:
        if path.stat().st_size > _MAX_MAPPING_BYTES:
            raise ValueError(f"it exceeds {_MAX_MAPPING_BYTES >> 20} MiB")
        # The base loader builds only strings, so a token such as 1234e567 is not read as a number.
        content = yaml.load(path.read_bytes(), yaml.BaseLoader)
        groups, seen = [], set()
        for now, previous, pairs in content["reactive_all_mapping"]:
            groups.append([token for first, second in [(now, previous), *pairs] for token in (first, second)])
            if not pairs or not all(isinstance(token, str) for token in groups[-1]):
                raise ValueError(f"the group of {now} is not [now, previous, [[now, previous], ...]]")
            if repeated := [token for token, count in Counter(groups[-1]).items() if count > 1 or token in seen]:
                raise ValueError(f"the token {repeated[0]} occurs twice")
            seen.update(groups[-1])
    except (OSError, ValueError, LookupError, TypeError, RecursionError, yaml.YAMLError) as error:
        raise wm.UserError(
            f"{path} has no usable `reactive_all_mapping`: {error}. Pass NAVSIM's train_test_split/SPLIT.yaml of a "
            "public two-stage split."
        ) from error
    return groups


def _validate_group(group: tuple[NavsimSample, ...], errors: wm.ErrorCollector) -> None:
    if [frame.synthetic for frame in group] != [index >= 2 for index in range(len(group))]:
        errors.add(f"The group of {group[0].token} must have two original scenes, and otherwise synthetic ones.")
    for now, previous in itertools.batched(group, 2, strict=True):
        if not 0 < now.time_us - previous.time_us < _MAX_GAP_US:
            gap = (now.time_us - previous.time_us) / 1e6
            errors.add(f"{now.token} is {gap:g} s after {previous.token}, its pair in the mapping; expected about 0.5.")


@attrs.frozen(kw_only=True)
class TwoStageCache(wm.Dataset):
    """A metric cache of NAVSIM v2 with synthetic scenes."""

    root: Any = None
    """The cache's directory."""
    maps: Path | None = None
    """The directory of nuPlan's maps, which has `nuplan-maps-v1.0.json`."""
    mapping: Path | None = None
    """The split's YAML file, which has `reactive_all_mapping`."""

    incidental = ("root", "maps", "mapping")  # the episodes have their content

    def _list_frames(self) -> dict[str, tuple[str, NavsimSample]]:
        metric_cache = MetricCache(root=self.location())
        if (first := next(metric_cache.list_files(), None)) is None or (
            first.is_file() and cache.read_header(first).version != 2
        ):
            raise wm.UserError(f"{self.root} is not a metric cache of NAVSIM v2. Check {wm.format_setting('data')}.")
        logs: Iterable[Any] = metric_cache.episodes()
        return {frame.token: (log.id, frame) for log in logs for frame in log.frames}

    @override
    def episodes(self) -> Iterable[TwoStageLog]:
        groups_by_log: dict[str, list[tuple[NavsimSample, ...]]] = {}
        frames, token_groups, logs = {}, [], []
        with wm.ErrorCollector() as errors:
            with errors.catch():
                frames = self._list_frames()
            for option, placeholder in (("mapping", "SPLIT_YAML"), ("maps", "DIR")):
                if getattr(self, option) is None:
                    setting = wm.format_setting(f"dataset.{option}", placeholder)
                    errors.add(f"The metric cache does not contain the {option}. Pass {setting}.")
            with errors.catch():
                token_groups = read_mapping(self.mapping) if self.mapping and frames else []
            if missing := [token for tokens in token_groups for token in tokens if token not in frames]:
                errors.add(
                    f"The metric cache lacks {len(missing)} scenes of the mapping: {wm.first_few(missing)}. "
                    "Use the mapping of the cache's split."
                )
            for tokens in token_groups:
                if all(token in frames for token in tokens):
                    _validate_group(group := tuple(frames[token][1] for token in tokens), errors)
                    groups_by_log.setdefault(frames[tokens[0]][0], []).append(group)
            for log, groups in sorted(groups_by_log.items()) if self.maps else ():
                with errors.catch():
                    path: Any = groups[0][0].source
                    scene = cache.parse_reactive_scene(path, cache.decompress_file(path))  # a log is on one map
                    map_path = locate_map(Path(str(self.maps)), scene.map_version, scene.map_name)
                    logs.append(TwoStageLog(log, tuple(groups), map_path))
        return logs
