"""V-JEPA 2 on the layers of transformers.

`VJEPA2Model.forward` cannot forecast. It encodes the complete clip and masks afterwards, which leaks the future. It
uses mask token 1, which was never trained. It also assumes that every frame is a square of the training size.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import wmeval_sdk as wm
from wmeval_adapters.checkpoints import StateDict
from wmeval_adapters.vjepa.constants import PATCH, TUBELET
from wmeval_sdk.storage import load_tensors

# The layers decode a token index to time, row and column on a square grid. This size exceeds any frame's.
_GRID_SIZE = 1 << 16


def _apply_layers(network: Any, tokens: Tensor) -> Tensor:
    """Apply the layers and the final norm of `network` to `tokens` (B, t, h, w, C), with their actual positions."""
    times, rows, columns = (torch.arange(length, device=tokens.device) for length in tokens.shape[1:4])
    token_indices = ((times[:, None, None] * _GRID_SIZE + rows[:, None]) * _GRID_SIZE + columns).view(1, -1)
    hidden = tokens.flatten(1, 3)
    for layer in network.layer:
        hidden = layer(hidden, token_indices)[0]
    normed: Tensor = network.layernorm(hidden)
    return normed.view(tokens.shape)


class Encoder(nn.Module):
    """The online encoder."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.settings = network.config.num_attention_heads, network.config.hidden_act, network.config.layer_norm_eps
        """The hyperparameters that affect the features, which the weights do not determine."""

    def forward(self, clips: Tensor) -> Tensor:
        """Map normalized `clips` (B, T, 3, H, W) to tokens (B, T / 2, h, w, C)."""
        grid = -1, clips.shape[-2] // PATCH, clips.shape[-1] // PATCH
        return _apply_layers(self.network, self.network.embeddings(clips).unflatten(1, grid).contiguous())


class Predictor(nn.Module):
    """Predicts several tubelets in one pass."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, context: Tensor, tubelet_count: int) -> Tensor:
        """Predict the tokens (B, tubelet_count, h, w, C) that follow `context` (B, t, h, w, C)."""
        batch_size, _, row_count, column_count, _ = context.shape
        embeddings = self.network.embeddings
        masks = embeddings.mask_tokens[0].expand(batch_size, tubelet_count, row_count, column_count, -1)
        tokens = torch.cat([embeddings.predictor_embeddings(context), masks], dim=1)
        predicted: Tensor = self.network.proj(_apply_layers(self.network, tokens)[:, -tubelet_count:])
        return predicted


def read_vjepa2(config_file: Path, weights_file: Path) -> tuple[Encoder, Predictor]:
    """Read the encoder and the predictor of a `VJEPA2Model` that transformers saved."""
    transformers = wm.import_extra("transformers", extra="transformers", feature="The adapter vjepa2")
    try:
        config = transformers.VJEPA2Config.from_json_file(config_file)
    except ValueError as error:
        raise wm.UserError(f"{config_file} is not a V-JEPA 2 configuration ({error}). Download it again.") from error
    if (config.tubelet_size, config.patch_size) != (TUBELET, PATCH):
        raise wm.UserError(
            f"{config_file} has tokens of {config.tubelet_size} frames and {config.patch_size} pixels, and vjepa2 "
            f"implements {TUBELET} and {PATCH}. Wrap that model in a custom wm.LatentAdapter."
        )
    model = StateDict(load_tensors(weights_file), weights_file).build_network(lambda: transformers.VJEPA2Model(config))
    for layer in (*model.encoder.layer, *model.predictor.layer):
        layer.attention.grid_size = _GRID_SIZE
    return Encoder(model.encoder), Predictor(model.predictor)
