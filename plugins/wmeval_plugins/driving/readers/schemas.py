"""The column names and keys that the readers of generic files accept. docs/driving-data.md lists them."""

from collections.abc import Mapping

from wmeval_plugins.driving.readers.columns import Role, Schema, parse_names

_ROLES: tuple[Role, ...] = ("prediction", "truth")
_SCORES = "score scores confidence confidences conf likelihood log_prob log_probs log_probability log_probabilities"
_TIMES = "timestamp timestamps ts seconds step steps timestep timesteps time_step"
_MASKS = {"valid": "valid is_valid validity valid_mask avail availability availabilities", "mask": "mask masks"}

LOG_NAMES = "log_id log_name drive drive_id recording recording_id sequence sequence_id"
"""Names that are read as the log if no column is named `log`."""
SCENE_NAMES = "scene scene_id scene_name scene_token"


def _build_schemas(aliases: Mapping[str, str], fallbacks: Mapping[str, str]) -> dict[Role, Schema]:
    return {role: Schema(aliases=aliases, fallbacks=fallbacks, role=role) for role in _ROLES}


SERIES_COLUMNS = _build_schemas(
    parse_names(
        {name: name for name in ("x", "y", "mode", "log", "kind", "length", "width")}
        | {"id": "id sample sample_id sample_token token", "track": "track track_id", "scene": "scene scene_id"}
        | {"t": "t time", "yaw": "yaw heading", "speed": "speed velocity", "probability": "probability prob"}
        | _MASKS
    ),
    parse_names(
        {"t": f"{_TIMES} times frame frame_id frame_index", "probability": f"probabilities probs {_SCORES}"}
        | {"log": f"logs {LOG_NAMES}", "scene": "scene_name scene_token", "mode": "mode_id mode_index"}
        | {"yaw": "theta psi orientation", "kind": "type class category agent_type object_type"}
    ),
)
"""CSV files of trajectories or of tracks."""

TRAJECTORY_KEYS = _build_schemas(
    {"": "trajectories"}
    | parse_names(
        {name: name for name in ("times", "interval", "probabilities", "logs", "agents", "agent_kinds")}
        | {"ids": "ids id", "trajectories": "trajectories trajectory traj trajs"}
        | _MASKS
    ),
    parse_names(
        {"ids": "tokens token sample_tokens sample_token sample_ids sample_id", "times": f"t time {_TIMES}"}
        | {"interval": "dt", "probabilities": f"probability prob probs {_SCORES}"}
        | {"logs": f"log log_ids log_names {LOG_NAMES} scenes scene_ids scene_names scene_tokens {SCENE_NAMES}"}
    ),
)
"""npz and JSON files of trajectories, and the entries of a JSON file."""

SCENE_KEYS = Schema(
    aliases=parse_names({name: name for name in ("ids", "kinds", "sizes", "times", "states", "ego")} | _MASKS),
    fallbacks=parse_names({"times": "t time timestamp timestamps"}),
    role="truth",
)
"""npz files of one scene."""

SIGNAL_COLUMNS = _build_schemas(
    {"": "signal"}
    | parse_names(
        {name: name for name in ("id", "image", "log", "left", "top", "right", "bottom")}
        | {"signal": "signal label state"}
    ),
    parse_names({"log": LOG_NAMES}),
)
"""CSV files of traffic lights."""
