"""Finding a trained head in the run directory or the cache, and training it under a lock on a miss."""

import contextlib
from collections.abc import Mapping

import numpy as np
import torch

import wmeval_sdk as wm
from wmeval_plugins.forecasting.heads import TENSOR_KEYS, Head
from wmeval_plugins.forecasting.probe import Probe, ProbedCacheEntry
from wmeval_plugins.forecasting.training import Trainer
from wmeval_sdk.arrays import Array, to_numpy
from wmeval_sdk.storage import CacheEntry, digest, get_cache_entry


def _read_or_lock(entry: CacheEntry, exit_stack: contextlib.ExitStack) -> dict[str, Array] | None:
    """Read `entry`, or on a miss lock it until `exit_stack` closes, so that concurrent runs train a head once."""
    if (arrays := entry.read()) is None:
        exit_stack.enter_context(entry.lock())
        arrays = entry.read() if entry.path.exists() else None
    return arrays


def _read_retained(cache: wm.MemoryCache, key: str, probe: Probe | None) -> dict[str, Array] | None:
    """Return the head of an earlier call of the `Evaluator`, unless the encoder's probe has changed since."""
    arrays, stored_probe = cache.get(("head", key)) or (None, None)
    return arrays if probe is None or (stored_probe and probe.matches(stored_probe)) else None


def _train_head(
    trainer: Trainer, entry: CacheEntry, checkpoint: CacheEntry, metadata: Mapping[str, str]
) -> dict[str, Array]:
    """Train a head, resuming from `checkpoint`, and store it in `entry`."""
    arrays = {key: to_numpy(tensor) for key, tensor in trainer.train(checkpoint).to_tensors().items()}
    if not all(np.isfinite(array).all() for array in arrays.values()):
        checkpoint.delete()
        raise wm.UserError(f"The head became NaN in training. Check the features of {trainer.encoder.name}.")
    if trainer.job.ranks.rank == 0:
        entry.write(arrays, metadata)
        checkpoint.delete()
    return arrays


def load_or_train_head(trainer: Trainer, metadata: dict[str, str], task_settings: tuple[object, ...]) -> Head:
    """Return the head that `trainer` produces, and add its file to the run directory.

    Args:
        trainer: Trains the head if neither the run directory nor the cache has it.
        metadata: The metadata of the head's file, with the encoder's signature.
        task_settings: The task's version and the options that change the head. They are part of the cache key.

    Returns:
        The head, on the run's device.
    """
    job, encoder, sampler = trainer.job, trainer.encoder, trainer.sampler
    clips, policy = list(dict.fromkeys(clip for clip, _ in sampler.frames)), sampler.geometry_policy
    fit_mode = policy.constraints.fit if policy.fixed_size else None
    settings = (*task_settings, sampler.crop_size, fit_mode, trainer.schedule)
    key = job.ranks.run_on_rank_zero(lambda: digest((metadata, clips, settings, job.runtime.precision, job.seed)))
    probe = job.ranks.gather(Probe.measure(encoder, sampler.crop_size))[0] if encoder.is_user_defined else None
    entry = ProbedCacheEntry(get_cache_entry("heads", key).path, probe)
    checkpoint = ProbedCacheEntry(get_cache_entry("unfinished-heads", key).path, probe)

    # Training again on another machine could differ in the last bits, so a run resumes with the copy that it stored.
    file_name, arrays = f"head-{key[:12]}.safetensors", None
    if job.directory:
        arrays = job.ranks.run_on_rank_zero(ProbedCacheEntry(job.directory / file_name, probe).read)
    arrays = arrays or job.ranks.run_on_rank_zero(lambda: _read_retained(job.cache, key, probe))
    with contextlib.ExitStack() as exit_stack:
        arrays = arrays or job.ranks.run_on_rank_zero(lambda: _read_or_lock(entry, exit_stack))
        if arrays is None:
            arrays = _train_head(trainer, entry, checkpoint, metadata)
    job.cache.put(("head", key), (arrays, probe), sum(array.nbytes for array in arrays.values()))
    job.add_artifact(file_name, CacheEntry.pack(entry.attach_probe(arrays), metadata))
    return Head(*(torch.tensor(arrays[name], device=job.runtime.device) for name in TENSOR_KEYS))
