"""A restricted unpickler for NAVSIM's and planners' files, which neither imports nor calls what they reference.

Every allowed name, NumPy's too, loads as an inert stub. Numbers are decoded afterwards, and only those needed.
"""

import contextlib
import lzma
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

import wmeval_sdk as wm
from wmeval_sdk.arrays import Array

_PDM = "navsim.planning.simulation.planner.pdm_planner"
_ACTORS = "nuplan.common.actor_state"
_ALLOWLIST = {
    "navsim.common.dataclasses": "Trajectory",
    "navsim.common.enums": "SceneFrameType",
    "navsim.planning.metric_caching.metric_cache": "MetricCache MapParameters",
    f"{_PDM}.observation.pdm_observation": "PDMObservation",
    f"{_PDM}.observation.pdm_occupancy_map": "PDMOccupancyMap PDMDrivableMap",
    f"{_PDM}.utils.pdm_path": "PDMPath",
    f"{_ACTORS}.agent": "Agent",
    f"{_ACTORS}.car_footprint": "CarFootprint",
    f"{_ACTORS}.dynamic_car_state": "DynamicCarState",
    f"{_ACTORS}.ego_state": "EgoState",
    f"{_ACTORS}.oriented_box": "OrientedBox",
    f"{_ACTORS}.scene_object": "SceneObjectMetadata",
    f"{_ACTORS}.state_representation": "Point2D StateSE2 StateVector2D TimePoint",
    f"{_ACTORS}.static_object": "StaticObject",
    f"{_ACTORS}.tracked_objects": "TrackedObjects",
    f"{_ACTORS}.tracked_objects_types": "TrackedObjectType",
    f"{_ACTORS}.vehicle_parameters": "VehicleParameters",
    "nuplan.common.maps.maps_datatypes": "SemanticMapLayer",
    "nuplan.planning.simulation.observation.observation_type": "DetectionsTracks",
    "nuplan.planning.simulation.trajectory.interpolated_trajectory": "InterpolatedTrajectory",
    "nuplan.planning.simulation.trajectory.trajectory_sampling": "TrajectorySampling",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy.core.numeric": "_frombuffer",
    "pathlib": "PosixPath WindowsPath",
    "pathlib._local": "PosixPath WindowsPath",
    "shapely.io": "from_wkb",
}
_NUMERIC_DTYPES = ("f2", "f4", "f8", "i4", "i8", "u1", "b1")


class StoredObject:
    """A stub for a pickled object, with its constructor arguments in `args` and its attributes."""

    def __init__(self, *args: Any) -> None:
        self.args = args


class _StoredWithState(StoredObject):
    """A stub for a NumPy object, whose state is a tuple."""

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _UnknownObject(_StoredWithState):
    """A stub for an object of any class. It discards the items of a dict or list subclass."""

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def extend(self, items: Any) -> None:
        pass

    append = extend


class _Unpickler(pickle.Unpickler):
    allow_unknown = False

    def persistent_load(self, persistent_id: Any) -> Any:
        """Return the id itself, which is how torch describes a tensor's storage."""
        return persistent_id

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 stores bytes
            return lambda content, encoding: str.encode(content, "latin-1")
        if name not in _ALLOWLIST.get(module.replace("numpy._core.", "numpy.core."), "").split():
            if self.allow_unknown and module == "collections" and name in ("OrderedDict", "defaultdict"):
                return lambda *args: {}
            if self.allow_unknown:
                return type(name, (_UnknownObject,), {})
            raise pickle.UnpicklingError(
                f"it references {module}.{name}, which is not in the allowlist of NAVSIM's classes"
            )
        if name == "from_wkb":  # the most frequent call, so its stub is a builtin that runs no Python
            return memoryview
        # A new class each time, since a pickle can set attributes on the returned object.
        return type(name, (_StoredWithState if module.startswith("numpy") else StoredObject,), {})


def load_pickle(file: IO[bytes], *, allow_unknown: bool = False) -> Any:
    """Load a pickle, with `StoredObject` for every object, and the bytes of its WKB for every polygon.

    Args:
        file: The pickle.
        allow_unknown: Whether names outside the allowlist load as stubs too, instead of being rejected.
    """
    unpickler = _Unpickler(file)
    unpickler.allow_unknown = allow_unknown
    return unpickler.load()


@contextlib.contextmanager
def translate_read_errors(path: Path, format_name: str) -> Iterator[None]:
    """Convert the errors from reading `path` to a `UserError` that names the file and the expected format."""
    try:
        yield
    except OSError as error:
        raise wm.UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (
        pickle.UnpicklingError, lzma.LZMAError, EOFError, AttributeError, LookupError, TypeError, ValueError
    ) as error:  # fmt: skip
        raise wm.UserError(
            f"{path} is not {format_name} ({error}). Copy it again, or regenerate it with NAVSIM."
        ) from error


def _decode_dtype(stored: Any) -> np.dtype[Any]:
    if stored.args[0] not in _NUMERIC_DTYPES:
        raise ValueError(f"it has values of type '{stored.args[0]}' where numbers are expected")
    descriptor: str = stored.state[1] + stored.args[0]
    return np.dtype(descriptor)


def decode_scalar(value: Any) -> float:
    """Decode a Python number or a stored NumPy scalar."""
    return float(
        np.frombuffer(value.args[1], _decode_dtype(value.args[0]))[0] if isinstance(value, StoredObject) else value
    )


def decode_scalars(values: Sequence[Any]) -> Array:
    """Decode N scalars to float64 (N,). Scalars of a single dtype are decoded in one call."""
    types = {value.args[0] if isinstance(value, StoredObject) else None for value in values}
    if len(types) > 1 or None in types or not types:
        return np.array([decode_scalar(value) for value in values], np.float64)
    packed = b"".join([value.args[1] for value in values])
    return np.frombuffer(packed, _decode_dtype(*types)).reshape(len(values)).astype(np.float64)


def decode_string(value: Any) -> str:
    """Decode a Python string or a stored NumPy string."""
    return str(value.args[1].decode("utf-32-le") if isinstance(value, StoredObject) else value)


def decode_array(value: Any) -> Array:
    """Decode a stored array or a list to float64."""
    if not isinstance(value, _StoredWithState):
        return np.array(value, np.float64)
    if type(value).__name__ == "_frombuffer":
        data, dtype, shape, order = value.args
    else:
        _, shape, dtype, is_fortran, data = value.state
        order = "F" if is_fortran else "C"
    return np.frombuffer(data, _decode_dtype(dtype)).reshape(shape, order=order).astype(np.float64)


def decode_objects(value: Any) -> list[Any]:
    """Return the items of a list or of a stored object array."""
    if type(value).__name__ == "_frombuffer":  # NumPy gives an empty list the type float
        return list(decode_array(value))
    return list(value.state[-1] if isinstance(value, _StoredWithState) else value)
