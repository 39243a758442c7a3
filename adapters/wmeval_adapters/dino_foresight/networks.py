"""The encoder and the predictor. Modules are named as in the published checkpoints."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention

from wmeval_adapters.dinov2 import normalize_imagenet
from wmeval_sdk.geometry import resize_positions


class Encoder(nn.Module):
    """Several layers of DINOv2, standardised and projected on their principal components."""

    def __init__(self, layers: Sequence[int], width: int, component_count: int) -> None:
        super().__init__()
        self.layers, self.width = list(layers), width
        self.mean, self.std, self.pca_mean = (nn.Parameter(torch.empty(len(layers) * width)) for _ in range(3))
        self.pca_components = nn.Parameter(torch.empty(component_count, len(layers) * width))
        self.backbone: Any = None

    def extract_layer_features(self, frames: Tensor) -> Tensor:
        """Map frames (N, 3, H, W) to concatenated patch tokens (N, h, w, layers x width), after the final norm."""
        maps = self.backbone.forward_intermediates(
            normalize_imagenet(frames), self.layers, norm=True, output_fmt="NLC", intermediates_only=True
        )
        grid = self.backbone.patch_embed.dynamic_feat_size(frames.shape[-2:])
        return torch.unflatten(torch.cat(maps, dim=-1), 1, grid)

    def project(self, features: Tensor) -> Tensor:
        """Map the output of `extract_layer_features` to its principal components (..., K)."""
        return linear((features - self.mean) / self.std - self.pca_mean, self.pca_components)

    def restore(self, components: Tensor, channel_count: int) -> Tensor:
        """Invert the projection of `components` (..., K), and return the last `channel_count` channels."""
        channels = slice(-channel_count, None)
        return (components @ self.pca_components[:, channels] + self.pca_mean[channels]) * self.std[
            channels
        ] + self.mean[channels]


class _Attention(nn.Module):
    """Pre-norm residual attention along L of (A, B, L, D), with queries from `start_index` on."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.fn = nn.ModuleDict({"mha": nn.MultiheadAttention(width, head_count)})

    def forward(self, tokens: Tensor, start_index: int = 0) -> Tensor:
        # Use only the module's weights: its `forward` materializes the full attention matrix.
        attention: Any = self.fn["mha"]
        normed, width = self.norm(tokens).flatten(0, 1), tokens.shape[-1]
        query = linear(normed[:, start_index:], attention.in_proj_weight[:width], attention.in_proj_bias[:width])
        key, value = linear(normed, attention.in_proj_weight[width:], attention.in_proj_bias[width:]).chunk(2, dim=-1)
        query, key, value = (
            part.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2) for part in (query, key, value)
        )
        attended = scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        return torch.unflatten(attention.out_proj(attended), 0, tokens.shape[:2]).add_(tokens[:, :, start_index:])


class _Perceptron(nn.Module):
    """A pre-norm residual MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        net = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Identity(), nn.Linear(4 * width, width))
        self.fn = nn.ModuleDict({"net": net})

    def forward(self, tokens: Tensor) -> Tensor:
        residual: Tensor = self.fn["net"](self.norm(tokens))
        return residual.add_(tokens)


class _Layer(nn.ModuleList):
    """Temporal then spatial attention, or joint attention over both, followed by an MLP."""

    def __init__(self, width: int, head_count: int, is_factorised: bool) -> None:
        super().__init__([*(_Attention(width, head_count) for _ in range(1 + is_factorised)), _Perceptron(width)])

    def forward(self, tokens: Tensor, first_slot: int) -> Tensor:
        """Map tokens (B, T, N, D) to (B, T - first_slot, N, D)."""
        *attentions, perceptron = self
        batch_size, _, token_count, width = tokens.shape
        if len(attentions) == 2:
            tokens = attentions[1](attentions[0](tokens.transpose(1, 2), first_slot).transpose(1, 2))
        else:
            tokens = attentions[0](tokens.flatten(1, 2)[:, None], first_slot * token_count).view(
                batch_size, -1, token_count, width
            )
        output: Tensor = perceptron(tokens)
        return output


class _Transformer(nn.Module):
    """Predicts the masked last time slot."""

    def __init__(self, grid: Sequence[int], layers: Sequence[_Layer], output: nn.Linear) -> None:
        super().__init__()
        tables = {f"d_{axis}": torch.empty(length, output.in_features // 3) for axis, length in enumerate(grid)}
        self.pos_embd: Any = nn.ModuleDict({"emb": nn.ParameterDict(tables)})
        self.transformer: Any = nn.ModuleDict({"layers": nn.ModuleList(layers)})
        self.fc_out = output

    def compute_positions(self, row_count: int, column_count: int) -> Tensor:
        """Return embeddings (T, h, w, D), with a third of the channels each for slot, row and column."""
        tables = self.pos_embd.emb
        row_table, column_table = (
            resize_positions(tables.d_1, (row_count,)),
            resize_positions(tables.d_2, (column_count,)),
        )
        return torch.cat(torch.broadcast_tensors(tables.d_0[:, None, None], row_table[:, None], column_table), dim=-1)

    def forward(self, slots: Tensor) -> Tensor:
        """Map slots (B, T, h, w, D) to the last slot's components (B, h, w, K)."""
        *inner_layers, final_layer = self.transformer.layers
        tokens = (slots + self.compute_positions(*slots.shape[2:4])).flatten(2, 3)
        for layer in inner_layers:
            tokens = layer(tokens, 0)
        # Nothing reads the context after the final layer, which therefore works on the last slot alone.
        return torch.unflatten(self.fc_out(final_layer(tokens, slots.shape[1] - 1)[:, 0]), 1, slots.shape[2:4])


class Predictor(nn.Module):
    """Predicts the next frame's components from those of the context frames."""

    def __init__(
        self,
        *,
        grid: Sequence[int],
        component_count: int,
        width: int,
        depth: int,
        head_count: int,
        is_factorised: bool,
        has_bias: bool,
    ) -> None:
        super().__init__()
        self.grid = tuple(grid)
        """The slot, row and column counts in training."""
        self.embed = nn.Linear(component_count, width)
        self.replace_vector = nn.Parameter(torch.empty(1, 1, 1, 1, width))
        layers = [_Layer(width, head_count, is_factorised) for _ in range(depth)]
        self.maskvit = _Transformer(grid, layers, nn.Linear(width, component_count, bias=has_bias))

    def forward(self, context: Tensor) -> Tensor:
        """Map `context` (B, T, h, w, K) to the next frame's components (B, h, w, K)."""
        embedded = self.embed(context)
        predicted: Tensor = self.maskvit(torch.cat([embedded, self.replace_vector.expand_as(embedded[:, :1])], dim=1))
        return predicted
