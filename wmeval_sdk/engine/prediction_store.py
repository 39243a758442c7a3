"""The `predictions` directory of a run: a model's outputs, keyed by the input of each call."""

import functools
import json
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from wmeval_sdk.arrays import Array
from wmeval_sdk.errors import UserError, format_setting
from wmeval_sdk.storage.files import check_format, write_atomic

_FORMAT_VERSION = 1


class PredictionStore:
    """Reads and writes the predictions of the run in `run_directory`."""

    def __init__(self, run_directory: Path) -> None:
        self.path = run_directory / "predictions"
        self._manifest_path = self.path / "manifest.json"

    @property
    def exists(self) -> bool:
        """Whether the run saves its predictions."""
        return self._manifest_path.exists()

    def read_manifest(self) -> dict[str, Any]:
        """Return the description of the model that made the predictions."""
        try:
            manifest = dict(json.loads(self._manifest_path.read_bytes()))
        except FileNotFoundError:
            raise UserError(
                f"The run in {self.path.parent} did not save its predictions. "
                f"Run it again with {format_setting('save_predictions', True)}."
            ) from None
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"{self._manifest_path} cannot be read: {error}.") from error
        check_format(manifest.pop("format", None), _FORMAT_VERSION, self._manifest_path)
        return manifest

    def write_manifest(self, manifest: Mapping[str, Any]) -> None:
        """Describe the model. From then on, the run always saves its predictions."""
        write_atomic(self._manifest_path, json.dumps({"format": _FORMAT_VERSION, **manifest}, indent=1).encode())

    def write(self, arrays: Mapping[str, Array]) -> None:
        """Store the arrays of one call. They replace any earlier ones with the same keys."""
        contiguous = {key: np.ascontiguousarray(array) for key, array in arrays.items()}
        name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.safetensors"
        write_atomic(self.path / name, safetensors.numpy.save(contiguous))

    def list_files(self) -> list[Path]:
        """Return the files of arrays, oldest first."""
        return sorted(self.path.glob("*.safetensors"))

    @functools.cached_property
    def _files_by_key(self) -> dict[str, Path]:
        files: dict[str, Path] = {}
        for path in self.list_files():
            try:
                with safetensors.safe_open(path, "np") as file:
                    files |= dict.fromkeys(file.keys(), path)
            except (OSError, safetensors.SafetensorError) as error:
                raise UserError(f"{path} is damaged ({error}). Generate the predictions again.") from error
        return files

    def read(self, keys: list[str]) -> list[Array | None]:
        """Return the array of each key, or None where there is none."""
        arrays: dict[str, Array] = {}
        for path in {self._files_by_key[key] for key in keys if key in self._files_by_key}:
            with safetensors.safe_open(path, "np") as file:
                arrays |= {key: file.get_tensor(key) for key in keys if self._files_by_key.get(key) == path}
        return [arrays.get(key) for key in keys]
