"""Matching a file's column names or keys to the fields that a reader needs, with their units."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import attrs

import wmeval_sdk as wm

type Role = Literal["prediction", "truth"]
type Content = Literal["prediction", "probability", "time", "mask"]

STEPS = "steps"
"""The unit of a time column of step indices."""
METRES_PER_FOOT = 0.3048


def _expand_units(groups: Mapping[str, float]) -> dict[str, float]:
    return {name: scale for names, scale in groups.items() for name in names.split()}


_LENGTH = _expand_units(
    {"m metre metres meter meters": 1, "cm": 0.01, "mm": 0.001, "km": 1000, "ft feet foot": METRES_PER_FOOT}
)
_TIME = _expand_units(
    {"s sec secs second seconds steps step frames frame": 1, "ms msec millis milliseconds": 1e-3}
    | {"us \u00b5s \u03bcs usec micros microseconds": 1e-6, "ns nanoseconds": 1e-9}
)
_ANGLE = _expand_units({"rad radian radians": 1, "deg degree degrees °": math.pi / 180})
_SPEED = _expand_units({"m/s mps": 1, "km/h kmh kph kmph": 1 / 3.6, "mph": 0.44704, "ft/s": METRES_PER_FOOT})
_SCALES = {
    **dict.fromkeys(("x", "y", "length", "width", "camera_height", "ahead", "trajectories", "sizes"), _LENGTH),
    **dict.fromkeys(("t", "time", "times", "interval"), _TIME),
    **dict.fromkeys(("yaw", "pitch"), _ANGLE),
    "speed": _SPEED,
    "probability": {"%": 0.01, "percent": 0.01},
}
_UNSCALED_UNITS = ("px", "pixels", "hz")
_BRACKETED_UNIT = re.compile(r"\s*[(\[](.*)[)\]]$")
_STEP_NAMES = frozenset({"step", "steps", "timestep", "timesteps", "time_step", "frame", "frame_id", "frame_index"})

_ROLE_WORDS: Mapping[Role, frozenset[str]] = {
    "prediction": frozenset({"pred", "preds", "predicted", "prediction", "predictions", "plan", "plans", "planned"})
    | {"est", "estimated", "forecast", "hat"},
    "truth": frozenset({"gt", "true", "truth", "ground", "groundtruth", "actual"}),
}
_POSITION_FIELDS = ("x", "y", "trajectories")
_FIELDS_WITH_ROLE = (*_POSITION_FIELDS, "yaw", "valid", "mask", "signal", "probability", "probabilities", "times")
_TRAJECTORY_WORDS = frozenset({"traj", "trajs", "trajectory", "trajectories", "waypoints"})
_POSITION_WORDS = _TRAJECTORY_WORDS | {"x", "y", "xy", "pos", "position", "positions", "poses", "path", "paths"}
_OUTPUT_WORDS = _ROLE_WORDS["prediction"] | {"model", "output", "outputs", "out", "ours", "refined", "planning"}
_OTHER_SUBJECT_WORDS = frozenset({"history", "hist", "his", "past", "inference", "runtime", "elapsed"})
_CONTENT_PATTERNS = {
    "probability": re.compile(
        r"p|pi|(log)?prob\w*|logp|scores?|conf(s|idences?)?|logits?|weights?|likelihoods?|ranks?|costs?"
    ),
    "time": re.compile(r"ts?|dt|times?|time(stamp|step)s?|stamps?|sec(ond)?s|fps|hz|freq(uency)?|interval"),
    "mask": re.compile(r"masks?|masked|(in)?valid(ity)?|avail\w*|pad(ded|ding)?|missing"),
}


@attrs.frozen(eq=False, kw_only=True)
class Schema:
    """The names under which a reader accepts its fields.

    Attributes:
        aliases: The field for each name. The empty name is the field of a bare role word, such as `pred`.
        fallbacks: The field for each name that is read only if no alias gives that field.
        role: Whether a name such as `pred_x` or one such as `gt_x` takes precedence over `x`.
    """

    aliases: Mapping[str, str]
    fallbacks: Mapping[str, str] = attrs.field(factory=dict)
    role: Role | None = None


@attrs.frozen
class Column:
    """A name in a file, and the field that it gives."""

    name: str
    field: str
    unit: str = ""
    priority: int = 1
    """0 for a fallback, 1 for an alias, and 2 for an alias with a word of the schema's role."""

    @property
    def scale(self) -> float:
        """The factor that converts its values to metres, seconds or radians."""
        return _SCALES.get(self.field, {}).get(self.unit, 1)

    @property
    def is_step_index(self) -> bool:
        """Whether its values count steps, and not seconds."""
        return self.unit in (STEPS, "step", "frames", "frame")


def parse_names(groups: Mapping[str, str]) -> dict[str, str]:
    """Return the field of each name, from the space-separated names of each field."""
    return {name: field for field, names in groups.items() for name in names.split()}


def normalize_name(name: str) -> str:
    """Return `name` in lower case, without a bracketed unit, with underscores for spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", _BRACKETED_UNIT.sub("", name.strip()).lower())


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^_.]+", normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)))


def _find_field(words: Sequence[str], schema: Schema) -> tuple[str, int] | None:
    """Return the field and the priority of a name without a unit."""
    if words and (name := "_".join(words)) in schema.aliases:
        return schema.aliases[name], 1
    if words and name in schema.fallbacks:
        return schema.fallbacks[name], 0
    unmarked = [word for word in words if schema.role is None or word not in _ROLE_WORDS[schema.role]]
    field = schema.aliases.get(name := "_".join(unmarked)) or schema.fallbacks.get(name)
    return (field, 2) if len(unmarked) < len(words) and field in _FIELDS_WITH_ROLE else None


def match_column(name: str, schema: Schema) -> Column | None:
    """Return the column that `name` denotes, or None if it gives no field of `schema`."""
    words, bracketed = _split_words(name), _BRACKETED_UNIT.search(name.strip())
    if match := _find_field([normalize_name(name)] if words else [], schema) or _find_field(words, schema):
        implied_unit = STEPS if "_".join(words) in _STEP_NAMES else ""
        return Column(name, match[0], bracketed[1].strip().lower() if bracketed else implied_unit, match[1])
    for length in (1, 2):  # `t_ms`, `speed_km_h`
        unit, match = "/".join(words[-length:]), _find_field(words[:-length], schema)
        if match and unit in _SCALES.get(match[0], ()):
            return Column(name, match[0], unit, match[1])
    return None


def _rank_column(column: Column) -> tuple[int, bool, bool]:
    """Of equal priorities, seconds outrank step indices, and a log outranks a scene, which is a part of one."""
    return column.priority, not column.is_step_index, not column.name.lower().startswith("scene")


def match_columns(names: Iterable[str], schema: Schema, source: object) -> dict[str, Column]:
    """Select the column of each field.

    Args:
        names: The header of a table, or the keys of a mapping.
        schema: The accepted names.
        source: The file, for error messages.

    Raises:
        UserError: If two names give one field with the same priority, or a unit is unknown.
    """
    candidates = [column for name in names if (column := match_column(name, schema))]
    position_priorities = {column.priority for column in candidates if column.field in _POSITION_FIELDS}
    if position_priorities >= {1, 2}:
        # Beside `pred_x`, the unmarked `x`, `y`, `yaw` and `valid` describe the ground truth.
        pose_fields = (*_POSITION_FIELDS, "yaw", "valid", "mask")
        candidates = [column for column in candidates if column.priority == 2 or column.field not in pose_fields]
    selected: dict[str, Column] = {}
    with wm.ErrorCollector() as errors:
        for column in sorted(candidates, key=_rank_column, reverse=True):
            first, units = selected.setdefault(column.field, column), _SCALES.get(column.field, _UNSCALED_UNITS)
            if first is not column and _rank_column(first) == _rank_column(column):
                errors.add(
                    f"{source} has two columns for '{column.field}': '{first.name}' and '{column.name}'. Keep one."
                )
            elif first is column and column.unit and column.unit not in units:
                errors.add(f"{source}: the unit of '{column.name}' is unknown. Use one of: {', '.join(units)}.")
    return selected


def has_role_word(name: str, role: Role) -> bool:
    """Return whether `name` has a word that marks `role`, such as `pred` or `gt`."""
    return any(word.rstrip("0123456789") in _ROLE_WORDS[role] for word in _split_words(name))


def could_contain(name: str, content: Content, role: Role) -> bool:
    """Return whether `name` suggests `content`, in a file that is read as `role`."""
    words = {word.rstrip("0123456789") for word in _split_words(name)}
    if words & _OTHER_SUBJECT_WORDS or has_role_word(name, "truth" if role == "prediction" else "prediction"):
        return False
    if content != "prediction":
        return any(map(_CONTENT_PATTERNS[content].fullmatch, words))
    is_output = words & _OUTPUT_WORDS and (words & _POSITION_WORDS or words <= _OUTPUT_WORDS - {"model"})
    return role == "prediction" and bool(is_output or words & _TRAJECTORY_WORDS)


def reject_unread_names(names: Iterable[str], fields: Mapping[Content, str], role: Role, source: object) -> None:
    """Reject the names that no field matched, and that could change a score.

    Args:
        names: The unmatched columns or keys.
        fields: For each kind of content that would change a score, the name under which it is read.
        role: What the file is read as.
        source: The file, for error messages.
    """
    with wm.ErrorCollector() as errors:
        for name in names:
            if content := next((content for content in fields if could_contain(name, content, role)), None):
                errors.add(
                    f"{source}: '{name}' is not read, and could be the {content}. "
                    f"If it is, name it {fields[content]}; if not, delete it."
                )
