"""Writing a finished result to a new run directory."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from wmeval_sdk.errors import UserError, first_few
from wmeval_sdk.results.evaluation_data import EvaluationData, SampleIndex
from wmeval_sdk.results.run_directory import RunDirectory
from wmeval_sdk.results.schema import RunIdentity

if TYPE_CHECKING:
    from wmeval_sdk.results.result import Result


def _copy_run(result: Result, source: Path, target: RunDirectory) -> None:
    if RunDirectory(source).read_json("result.json")["provenance"]["fingerprint"] != result.provenance["fingerprint"]:
        raise UserError(f"{source} now contains another run, so the rows of this result are gone. Run it again.")
    names = [path.relative_to(source) for path in source.rglob("[!.]*") if path.is_file()]
    for name in names:
        if name != Path("result.json"):
            (target.path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, target.path / name)
    target.write_json("result.json", result.to_json())


def _write_run(result: Result, data: EvaluationData, index: SampleIndex, target: RunDirectory) -> None:
    identity = {key: value for key, value in result.provenance.items() if key in RunIdentity.__required_keys__}
    # All rows are in one work unit. A run that resumed from it would count the other work units' samples twice.
    identity["units"] = "merged by Result.save"
    target.begin_run(identity, index, 1, [result.provenance["device"]], {})
    target.commit_work_unit(0, data)
    target.write_result(result.to_json(), result.resamples, has_records=bool(data.records))


def save_result(result: Result, path: Path, source: Path | tuple[EvaluationData, SampleIndex]) -> None:
    """Write `result` to the new or empty directory `path`. `source` is its run directory, or its rows and samples."""

    def check_empty() -> None:
        if names := sorted(item.name for item in path.iterdir() if not item.name.startswith(".")):
            raise UserError(f"{path} is not empty ({first_few(names, 3)}), and is unchanged. Choose a new directory.")

    try:
        path.mkdir(parents=True, exist_ok=True)
        check_empty()
        with filelock.FileLock(path / ".lock"):
            check_empty()  # another process may have held the lock
            if isinstance(source, Path):
                _copy_run(result, source, RunDirectory(path))
            else:
                _write_run(result, *source, RunDirectory(path))
    except OSError as error:
        raise UserError(f"Cannot save the result to {path}: {error.strerror}. Choose another directory.") from error
