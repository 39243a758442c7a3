"""The rank variables that torchrun and Slurm's srun put in the environment."""

import os

import attrs

from wmeval_sdk.errors import UserError, format_setting

_RANK_VARIABLES = (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))
"""By precedence. A batch script has SLURM_NTASKS too, but only a task that srun started has the step's count."""


@attrs.frozen
class Launch:
    """This process's rank among those that a launcher started."""

    rank: int
    size: int
    description: str
    """The variables that say so, with their values."""


def detect_launch() -> Launch | None:
    """Return the launch that the environment describes, or None for a single process.

    Raises:
        UserError: If the variables are invalid, or give no rendezvous address.
    """
    names = next((pair for pair in _RANK_VARIABLES if all(name in os.environ for name in pair)), None)
    if names is None:
        return None
    description = " and ".join(f"{name}={os.environ[name]}" for name in names)
    opt_out = f"To run in this process alone, pass {format_setting('distributed', False)}."
    rank, size = (int(value) if (value := os.environ[name]).isdecimal() else -1 for name in names)
    if size == 1:
        return None
    if not 0 <= rank < size:
        raise UserError(f"The environment has {description}, which is not a valid rank and world size. {opt_out}")
    if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
        raise UserError(
            f"This process is one of {size} ({description}), but MASTER_ADDR or MASTER_PORT is not set. "
            f"To share the work, export both, as the host of rank 0 and a free port on it. {opt_out}"
        )
    return Launch(rank, size, description)


def get_local_rank() -> int | None:
    """Return this process's index among those that a launcher started on this machine."""
    value = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", ""))
    return int(value) if value.isdecimal() else None
