"""Reusing the latents of real frames: in memory between an `Evaluator`'s calls, and on disk between processes."""

import time
from collections.abc import Sequence
from typing import Self

import attrs
import torch
from torch import Tensor

import wmeval_sdk as wm
from wmeval_plugins.forecasting.feature_encoder import FeatureEncoder
from wmeval_plugins.forecasting.feature_store import FeatureStore, read_size_limit
from wmeval_plugins.forecasting.probe import render_probe_frames
from wmeval_plugins.forecasting.uploads import upload_arrays, upload_tensor
from wmeval_sdk.geometry import Fit, Size, Windows, as_floats
from wmeval_sdk.media import Frame
from wmeval_sdk.storage import digest

_MAX_STORED_BYTES_PER_SECOND = 50e6
"""An encoder that produces latents faster than this, as DINOv2 does on a GPU, gains nothing from a disk."""


def _run_probe(encoder: FeatureEncoder, size: Size) -> tuple[Tensor, float] | None:
    """Return the latents of a fixed frame and the seconds that they take, or None if they are not reproducible."""
    frames, windows = render_probe_frames(size, encoder.runtime.device), Windows(Fit(size, size), encoder.patch)

    def encode_first_frame(frame_count: int) -> tuple[Tensor, float]:
        start_time = time.perf_counter()
        return encoder.compute_latents(frames[:frame_count], windows)[0].cpu(), time.perf_counter() - start_time

    latents, seconds = encode_first_frame(1)
    if encoder.is_user_defined or encoder.runtime.device.type != "cpu":  # a GPU's first call also loads kernels
        repeated, seconds = encode_first_frame(1)
        if not torch.equal(latents, repeated):
            return None
    if encoder.is_user_defined:  # its output may depend on the other frames of a batch
        tolerance = 1e-4 if encoder.runtime.get_usage()["precision"] == "float32" else 2e-2
        if (encode_first_frame(2)[0].float() - latents.float()).norm() > tolerance * latents.float().norm():
            return None
    return latents, seconds


@attrs.frozen(eq=False)
class FeatureCache:
    """Encodes frames, unless their latents are cached.

    A key covers the pixels that the encoder receives, their windows, the encoder's signature, the precision, and the
    exact bits of the encoder's output on a probe frame. A change of weights, code, library or device is thus a miss.

    Attributes:
        encoder: The encoder.
        identity: The part of the key that all frames have in common, or None if nothing is cached.
        dtype: The dtype of the latents, which are stored as bytes.
        memory: The cache of the `Evaluator`.
        store: The cache on disk, if it is enabled and faster than the encoder.
    """

    encoder: FeatureEncoder
    identity: str | None = None
    dtype: torch.dtype = torch.float32
    memory: wm.MemoryCache = attrs.field(factory=wm.MemoryCache)
    store: FeatureStore | None = None

    @classmethod
    def open(cls, job: wm.Job, encoder: FeatureEncoder, probe_size: Size) -> Self:
        """Return the cache of `encoder`, which must accept frames of the (H, W) `probe_size`. All ranks call this."""
        signature, max_bytes = job.ranks.run_on_rank_zero(lambda: encoder.signature), read_size_limit()
        if not (max_bytes or job.cache.max_bytes) or (probe := _run_probe(encoder, probe_size)) is None:
            return cls(encoder)
        latents, seconds = probe
        is_slow = latents.nbytes < seconds * _MAX_STORED_BYTES_PER_SECOND
        store = FeatureStore(max_bytes) if max_bytes and is_slow else None
        identity = digest((signature, job.runtime.get_usage(), latents))
        return cls(encoder, identity if store or job.cache.max_bytes else None, latents.dtype, job.cache, store)

    def compute_key(self, frame: Frame, windows: Windows) -> str | None:
        """Return the key of a fitted `frame`, or None if nothing is cached. Any thread may call this."""
        return self.identity and digest((self.identity, windows, frame))[:40]

    def _read_latents(self, key: str | None) -> Tensor | None:
        latents: Tensor | None = self.memory.get(key) if key else None
        if key and latents is None and self.store and (stored := self.store.read(key)) is not None:
            latents = torch.from_numpy(stored).view(self.dtype)
            self.memory.put(key, latents, latents.nbytes)
        return None if latents is None else upload_tensor(latents, self.encoder.runtime.device)

    def _write_latents(self, keys: Sequence[str | None], latents: Tensor) -> None:
        # Separate copies, so that evicting an entry frees its memory.
        entries = {
            key: entry.clone(memory_format=torch.contiguous_format)
            for key, entry in zip(keys, latents.cpu(), strict=True)
            if key and entry.dtype == self.dtype
        }
        for key, entry in entries.items():
            self.memory.put(key, entry, entry.nbytes)
        if self.store and entries:
            self.store.write({key: entry.view(torch.uint8).numpy() for key, entry in entries.items()})

    def encode_frames(self, frames: Sequence[Frame], keys: Sequence[str | None], windows: Windows) -> list[Tensor]:
        """Return the (windows, h, w, C) latents of each fitted frame, on the device. They must not be modified."""
        cached = {index: latents for index, key in enumerate(keys) if (latents := self._read_latents(key)) is not None}
        if missing := [index for index in range(len(frames)) if index not in cached]:
            pixels = upload_arrays([frames[index] for index in missing], self.encoder.runtime.device)
            latents = self.encoder.compute_latents(as_floats(pixels), windows)
            if self.identity:
                self._write_latents([keys[index] for index in missing], latents)
            cached.update(zip(missing, latents, strict=True))
        return [cached[index] for index in range(len(frames))]

    def flush(self) -> None:
        """Wait until the pending writes to disk have finished."""
        if self.store:
            self.store.flush()
