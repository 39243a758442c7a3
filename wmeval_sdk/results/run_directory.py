"""The run directory. Each file is written atomically, and `result.json` is written last."""

import contextlib
import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import filelock
import safetensors.numpy

from wmeval_sdk.arrays import Array
from wmeval_sdk.errors import UserError, first_few, format_setting
from wmeval_sdk.results.evaluation_data import EvaluationData, SampleIndex
from wmeval_sdk.storage.files import check_format, write_atomic

FORMAT = 1
_log = logging.getLogger("wmeval")


def find_differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """Yield each difference between two JSON values as `a.b: old, not new`."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        if "probe_values" in old and "probe_values" in new:  # outputs of a network, which vary with the device
            if math.dist(old["probe_values"], new["probe_values"]) > max(
                old["probe_tolerance"], new["probe_tolerance"]
            ):
                yield f"{path}: another output on the probe input"
            return
        if old.get("name") != new.get("name"):  # the options of different parts are not comparable
            yield f"{path}: {old.get('name')}, not {new.get('name')}"
            return
        for key in dict.fromkeys([*old, *new]):
            key_path = path if key == "options" else f"{path}.{key}".lstrip(".")
            yield from find_differences(old.get(key, "absent"), new.get(key, "absent"), key_path)
    elif old != new:
        summaries = ["present" if isinstance(value, Mapping) else str(value)[:70] for value in (old, new)]
        yield f"{path}: {summaries[0]}, not {summaries[1]}"


@attrs.frozen
class WorkUnitSummary:
    """What resuming needs to know of a stored work unit."""

    failure_count: int
    parts: set[tuple[str, str]]
    """Each (metric, part) that has rows."""


@attrs.frozen
class RunDirectory:
    """The files of one run."""

    path: Path

    def read_json(self, name: str) -> dict[str, Any]:
        """Read the JSON file `name`, and check its format version."""
        file = self.path / name
        try:
            document = dict(json.loads(file.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"{file} cannot be read ({error}). Run again into a new directory.") from error
        check_format(document.pop("format", None), FORMAT, file)
        return document

    def write_json(self, name: str, document: Mapping[str, Any], indent: int | None = 1) -> None:
        """Write the JSON file `name`, with the format version."""
        text = json.dumps({"format": FORMAT, **document}, indent=indent, allow_nan=False)
        write_atomic(self.path / name, text.encode())

    def _get_work_unit_path(self, index: int) -> Path:
        return self.path / "units" / f"{index:06}.safetensors"

    def list_work_unit_files(self) -> set[Path]:
        """Return the files of the committed work units."""
        return set(self.path.glob("units/*.safetensors"))

    @property
    def _is_finished(self) -> bool:
        return (self.path / "result.json").exists()

    def check_identity(self, identity: Mapping[str, Any]) -> None:
        """Raise `UserError` if the directory has rows or a result of a run that differs from `identity`."""
        if not self._is_finished and not self.list_work_unit_files():
            return  # an attempt that committed nothing can be replaced
        stored = self.read_json("run.json")["identity"]
        requested = json.loads(json.dumps(identity))
        if "model" not in requested:  # the weights of a task's adapters are not known yet
            requested.pop("task")
        if mismatches := list(find_differences({key: stored.get(key) for key in requested}, requested)):
            raise UserError(
                f"{self.path} contains another run, which is unchanged. It has {first_few(mismatches, 4)}. "
                f"Choose another {format_setting('out')}, or delete the directory."
            )

    @contextlib.contextmanager
    def lock_directory(self, identity: Mapping[str, Any]) -> Iterator[None]:
        """Lock the directory against other processes. `identity` is the part known before weights load."""
        lock, remedy = filelock.FileLock(self.path / ".lock"), f"Choose a new {format_setting('out')}."
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            names = [item.name for item in self.path.iterdir() if not item.name.startswith(".")]
            if names and "run.json" not in names:
                raise UserError(f"{self.path} contains other files ({first_few(names, 3)}). {remedy}")
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                _log.warning("Waiting for another process to finish with %s.", self.path)
                lock.acquire()
        except OSError as error:
            raise UserError(f"Cannot use {self.path} for the run: {error.strerror}. {remedy}") from error
        try:
            if "run.json" in names and "identity" not in self.read_json("run.json"):
                raise UserError(f"{self.path} contains another program's run.json. {remedy}")
            self.check_identity(identity)
            yield
        finally:
            lock.release()

    def summarize_work_units(self, work_unit_count: int) -> dict[int, WorkUnitSummary]:
        """Summarize the intact work units, by index.

        Raises:
            UserError: If the run is finished and has none, since nothing then shows that it is the same run.
        """
        summaries = {}
        for index in range(work_unit_count):
            if self._get_work_unit_path(index).exists():
                try:
                    stored = EvaluationData.from_bytes(self._get_work_unit_path(index).read_bytes())
                except ValueError:
                    _log.warning("%s is damaged and will be computed again.", self._get_work_unit_path(index))
                    continue
                parts = {(metric, part) for metric, rows in stored.rows.items() for part in set(rows.parts.tolist())}
                summaries[index] = WorkUnitSummary(len(stored.failed), parts)
        if self._is_finished and not summaries:
            raise UserError(
                f"{self.path} contains a finished run, which is unchanged. Its rows in units/ are missing or damaged, "
                f"so it cannot be verified. Choose another {format_setting('out')}, or delete the directory."
            )
        return summaries

    def read_devices(self) -> list[str]:
        """Return the names of the devices that computed the stored rows. Earlier releases did not record them."""
        return list(self.read_json("run.json").get("devices", ["unknown"]))

    def begin_run(
        self,
        identity: Mapping[str, Any],
        sample_index: SampleIndex,
        work_unit_count: int,
        devices: Sequence[str],
        artifacts: Mapping[str, bytes],
    ) -> None:
        """Mark the run as unfinished, and write the files that describe it."""
        for temporary_file in self.path.glob("units/.*.tmp"):
            temporary_file.unlink()
        (self.path / "result.json").unlink(missing_ok=True)
        self.write_json("run.json", {"identity": identity, "units": work_unit_count, "devices": devices})
        self.write_json("samples.json", attrs.asdict(sample_index, recurse=False), indent=None)
        for name, content in artifacts.items():
            write_atomic(self.path / name, content)

    def commit_work_unit(self, index: int, work_unit: EvaluationData) -> None:
        """Store the output of the work unit `index`."""
        write_atomic(self._get_work_unit_path(index), work_unit.to_bytes())

    def write_result(self, result: Mapping[str, Any], resamples: Mapping[str, Array], *, has_records: bool) -> None:
        """Write the resamples, the records and the result, which marks the run as finished."""
        write_atomic(self.path / "resamples.safetensors", safetensors.numpy.save(dict(resamples)))
        if has_records:
            lines = (f"{line}\n".encode() for work_unit in self.read_work_units() for line in work_unit.records)
            write_atomic(self.path / "records.jsonl", lines)
        self.write_json("result.json", result)

    def read_work_unit(self, index: int) -> EvaluationData:
        """Read one committed work unit."""
        try:
            return EvaluationData.from_bytes(self._get_work_unit_path(index).read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(
                f"{self._get_work_unit_path(index)} is missing or damaged. Run the same command again; "
                "with several machines, the run directory must be on a file system that they share."
            ) from error

    def read_work_units(self) -> Iterator[EvaluationData]:
        """Read the work units lazily, in order."""
        return map(self.read_work_unit, range(self.read_json("run.json")["units"]))

    def read_sample_index(self) -> SampleIndex:
        """Read `samples.json`."""
        return SampleIndex(**self.read_json("samples.json"))
