"""V-JEPA 1's networks, with modules named as in the published checkpoints."""

import functools
import math
from collections.abc import Callable
from pathlib import Path

import attrs
import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn

import wmeval_sdk as wm
from wmeval_adapters.checkpoints import StateDict, get_required
from wmeval_adapters.vjepa.constants import PATCH, TUBELET
from wmeval_sdk.geometry import resize_positions
from wmeval_sdk.storage import load_tensors

_Norm = functools.partial(nn.LayerNorm, eps=1e-6)
_HEAD_COUNTS_BY_WIDTH = {1024: 16, 1280: 16}


@attrs.frozen(kw_only=True)
class Architecture:
    """The hyperparameters of one transformer."""

    width: int
    depth: int
    head_count: int
    grid: tuple[int, int, int]
    """The tubelet, row and column counts of the position table."""

    def build_blocks(self) -> nn.Sequential:
        """Build the transformer blocks."""
        blocks = (Block(self.width, self.head_count, qkv_bias=True, norm_layer=_Norm) for _ in range(self.depth))
        return nn.Sequential(*blocks)

    def build_position_table(self) -> nn.Parameter:
        """Allocate the position table, in the checkpoint's shape."""
        return nn.Parameter(torch.empty(1, math.prod(self.grid), self.width))

    def add_positions(self, tokens: Tensor, table: Tensor) -> Tensor:
        """Add the first t entries of `table`, resized spatially, to (B, t, h, w, C), and return (B, t x h x w, C)."""
        _, tubelet_count, row_count, column_count, _ = tokens.shape
        table = table.view(-1, *self.grid[1:], self.width)
        if tubelet_count > len(table):
            raise wm.UserError(
                f"V-JEPA spans {len(table) * TUBELET} frames, and the context and the forecast take "
                f"{tubelet_count * TUBELET}. Shorten the context or the horizon."
            )
        return (tokens + resize_positions(table[:tubelet_count], (row_count, column_count))).flatten(1, 3)

    def compute_sincos_table(self, tubelet_count: int) -> Tensor:
        """Return the table (1, tubelet_count x h x w, C) with a third of the channels each for time, row and column."""
        frequency_count = math.ceil(self.width / 6)
        frequencies = 10000 ** (-torch.arange(frequency_count, dtype=torch.float64) / frequency_count)
        positions = torch.cartesian_prod(*map(torch.arange, (tubelet_count, *self.grid[1:])))
        angles = positions[..., None] * frequencies
        return torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(1)[None, :, : self.width].float()


class Encoder(nn.Module):
    """The online or the target encoder."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        token_shape = TUBELET, PATCH, PATCH
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv3d(3, architecture.width, token_shape, stride=token_shape)})
        self.pos_embed = architecture.build_position_table()
        self.blocks = architecture.build_blocks()
        self.norm = _Norm(architecture.width)

    def forward(self, clips: Tensor) -> Tensor:
        """Map normalized `clips` (B, T, 3, H, W) to tokens (B, T / 2, h, w, C)."""
        tokens = self.patch_embed["proj"](clips.transpose(1, 2)).movedim(1, -1).contiguous()
        encoded: Tensor = self.norm(self.blocks(self.architecture.add_positions(tokens, self.pos_embed)))
        return encoded.view(tokens.shape)


class Predictor(nn.Module):
    """Predicts several tubelets in one pass. They attend to each other, so each depends on their count."""

    def __init__(self, architecture: Architecture, encoder_width: int, mask_token_count: int, mask_token: int) -> None:
        super().__init__()
        self.architecture, self.mask_token = architecture, mask_token
        self.predictor_embed = nn.Linear(encoder_width, architecture.width)
        self.mask_tokens = nn.ParameterList(torch.empty(1, 1, architecture.width) for _ in range(mask_token_count))
        self.predictor_pos_embed = architecture.build_position_table()
        self.predictor_blocks = architecture.build_blocks()
        self.predictor_norm = _Norm(architecture.width)
        self.predictor_proj = nn.Linear(architecture.width, encoder_width)

    def forward(self, context: Tensor, tubelet_count: int) -> Tensor:
        """Predict the tokens (B, tubelet_count, h, w, C) that follow `context` (B, t, h, w, C)."""
        batch_size, _, row_count, column_count, _ = context.shape
        masks = self.mask_tokens[self.mask_token].expand(batch_size, tubelet_count, row_count, column_count, -1)
        tokens = torch.cat([self.predictor_embed(context), masks], dim=1)
        hidden = self.predictor_blocks(self.architecture.add_positions(tokens, self.predictor_pos_embed))
        predicted: Tensor = self.predictor_proj(self.predictor_norm(hidden.view(tokens.shape)[:, -tubelet_count:]))
        return predicted


def extend_positions(network: Encoder | Predictor, tubelet_count: int) -> Callable[..., Tensor]:
    """Return `network` as a function that spans `tubelet_count` tubelets.

    If its position table is shorter, a new sin-cos table replaces all of it, as in jepa-intuitive-physics.
    """
    if tubelet_count <= network.architecture.grid[0]:
        return network
    name = "pos_embed" if isinstance(network, Encoder) else "predictor_pos_embed"
    table = network.architecture.compute_sincos_table(tubelet_count).to(getattr(network, name))
    return lambda *arguments: torch.func.functional_call(network, {name: table}, arguments)


def _infer_architecture(state: StateDict, prefix: str, head_count: int | None, tubelet_count: int) -> Architecture:
    _, position_count, width = state.get_shape(f"{prefix}pos_embed")
    if head_count is None or width % head_count:
        raise wm.UserError(
            f"{state.path} has a network {width} wide, and does not record its number of attention heads. "
            f"Set it with {wm.format_setting('model.heads', 'N')}."
        )
    # A sin-cos table's first channel depends only on time, which distinguishes 32 x 14 x 14 from 8 x 28 x 28.
    _, run_lengths = state.tensors[f"{prefix}pos_embed"][0, :, 0].unique_consecutive(return_counts=True)
    if (
        1 < len(run_lengths) < position_count
        and run_lengths.min() == run_lengths.max()
        and len(run_lengths) != tubelet_count
    ):
        frame_count = len(run_lengths) * TUBELET
        raise wm.UserError(
            f"The positions in {state.path} are those of {frame_count} frames, not {tubelet_count * TUBELET}. "
            f"Set {wm.format_setting('model.clip_frames', frame_count)}."
        )
    side = math.isqrt(position_count // tubelet_count)
    if tubelet_count * side**2 != position_count:
        raise wm.UserError(
            f"The {position_count} positions in {state.path} are not those of {tubelet_count * TUBELET} square frames. "
            f"Set the length of its training clips with {wm.format_setting('model.clip_frames', 'N')}."
        )
    return Architecture(
        width=width,
        depth=state.count_children(f"{prefix}blocks"),
        head_count=head_count,
        grid=(tubelet_count, side, side),
    )


def read_vjepa1(
    path: Path, *, head_count: int | None, tubelet_count: int, mask_token: int
) -> tuple[Encoder, Encoder, Predictor]:
    """Read the online encoder, the target encoder and the predictor from a training checkpoint.

    Args:
        path: The checkpoint file.
        head_count: The number of attention heads. None infers it for the published widths.
        tubelet_count: The number of tubelets in a training clip.
        mask_token: The index of the predictor's mask token.
    """
    content = load_tensors(path)
    online, target, predictor = (
        StateDict({key.removeprefix("backbone."): value for key, value in state.tensors.items()}, path)
        for state in (
            StateDict(get_required(content, name, path), path) for name in ("encoder", "target_encoder", "predictor")
        )
    )
    head_count = head_count or _HEAD_COUNTS_BY_WIDTH.get(online.get_shape("pos_embed")[-1])
    encoder_architecture, predictor_architecture = (
        _infer_architecture(online, "", head_count, tubelet_count),
        _infer_architecture(predictor, "predictor_", head_count, tubelet_count),
    )
    if mask_token >= (mask_token_count := predictor.count_children("mask_tokens")):
        raise wm.UserError(
            f"{path} has {mask_token_count} mask tokens, so the index {mask_token} is out of range. "
            f"Set {wm.format_setting('model.mask_token', 0)}."
        )
    return (
        online.build_network(lambda: Encoder(encoder_architecture)),
        target.build_network(lambda: Encoder(encoder_architecture)),
        predictor.build_network(
            lambda: Predictor(predictor_architecture, encoder_architecture.width, mask_token_count, mask_token)
        ),
    )
