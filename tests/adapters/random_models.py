"""Checkpoints in the published layouts, with random weights at any size. The benchmarks use them too."""

import argparse

import torch


class RandomStateDict(dict):
    """A state dict of seeded random tensors, scaled to preserve the magnitude of activations."""

    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def add_uniform(self, key, *shape, scale=0.5, centre=0.0):
        self[key] = torch.empty(shape).uniform_(centre - scale, centre + scale, generator=self.generator)

    def add_linear(self, name, output_size, *input_shape, separator="."):
        self.add_uniform(
            f"{name}{separator}weight", output_size, *input_shape, scale=(3 / torch.Size(input_shape).numel()) ** 0.5
        )
        self.add_uniform(f"{name}{separator}bias", output_size)

    def add_norm(self, name, width):
        self.add_uniform(f"{name}.weight", width, centre=1.0)
        self.add_uniform(f"{name}.bias", width)

    def add_blocks(self, name, width, depth):
        for block in (f"{name}.{index}" for index in range(depth)):
            self.add_norm(f"{block}.norm1", width)
            self.add_linear(f"{block}.attn.qkv", 3 * width, width)
            self.add_linear(f"{block}.attn.proj", width, width)
            self.add_norm(f"{block}.norm2", width)
            self.add_linear(f"{block}.mlp.fc1", 4 * width, width)
            self.add_linear(f"{block}.mlp.fc2", width, 4 * width)


def build_dino_foresight(
    *, backbone=64, layers=(0, 2), components=10, width=12, depth=2, heads=2, grid=(2, 4), factorised=True, seed=0
):
    """Return the content of a Lightning checkpoint."""
    state, channel_count = RandomStateDict(seed), backbone * len(layers)
    for key, count in {"cls_token": 1, "register_tokens": 4, "pos_embed": 1 + 37**2}.items():
        state.add_uniform(f"dino_v2.{key}", 1, count, backbone)
    state.add_uniform("dino_v2.mask_token", 1, backbone)
    state.add_linear("dino_v2.patch_embed.proj", backbone, 3, 14, 14)
    state.add_blocks("dino_v2.blocks", backbone, layers[-1] + 1)
    for index in range(layers[-1] + 1):
        state.add_uniform(f"dino_v2.blocks.{index}.ls1.gamma", backbone)
        state.add_uniform(f"dino_v2.blocks.{index}.ls2.gamma", backbone)
    state.add_norm("dino_v2.norm", backbone)
    state.add_uniform("mean", channel_count)
    state.add_uniform("std", channel_count, centre=1.0)
    state.add_uniform("pca_mean", channel_count)
    state.add_uniform("pca_components", components, channel_count, scale=(3 / channel_count) ** 0.5)

    state.add_linear("embed", width, components)
    state.add_uniform("replace_vector", 1, 1, 1, 1, width)
    for axis, length in enumerate((5, *grid)):
        state.add_uniform(f"maskvit.pos_embd.emb.d_{axis}", length, width // 3)
    for layer in (f"maskvit.transformer.layers.{index}" for index in range(depth)):
        *attentions, perceptron = (f"{layer}.{index}" for index in range(2 + factorised))
        for attention in attentions:
            state.add_norm(f"{attention}.norm", width)
            state.add_linear(f"{attention}.fn.mha.in_proj", 3 * width, width, separator="_")
            state.add_linear(f"{attention}.fn.mha.out_proj", width, width)
        state.add_norm(f"{perceptron}.norm", width)
        state.add_linear(f"{perceptron}.fn.net.0", 4 * width, width)
        state.add_linear(f"{perceptron}.fn.net.3", width, 4 * width)
    state.add_linear("maskvit.fc_out", components, width)
    arguments = argparse.Namespace(heads=heads, d_layers=list(layers), masking="simple_replace")
    return {"state_dict": dict(state), "hyper_parameters": {"args": arguments}}


def build_vjepa(*, width=16, depth=2, predictor_width=8, predictor_depth=1, grid=(8, 3, 3), seed=0):
    """Return the content of a V-JEPA 1 training checkpoint."""
    parts = {
        name: RandomStateDict(seed + index) for index, name in enumerate(("encoder", "target_encoder", "predictor"))
    }
    *encoders, predictor = parts.values()
    position_count = torch.Size(grid).numel()
    for encoder in encoders:
        encoder.add_linear("patch_embed.proj", width, 3, 2, 16, 16)
        encoder.add_uniform("pos_embed", 1, position_count, width)
        encoder.add_blocks("blocks", width, depth)
        encoder.add_norm("norm", width)
    predictor.add_linear("predictor_embed", predictor_width, width)
    predictor.add_uniform("mask_tokens.0", 1, 1, predictor_width)
    predictor.add_uniform("mask_tokens.1", 1, 1, predictor_width)
    predictor.add_uniform("predictor_pos_embed", 1, position_count, predictor_width)
    predictor.add_blocks("predictor_blocks", predictor_width, predictor_depth)
    predictor.add_norm("predictor_norm", predictor_width)
    predictor.add_linear("predictor_proj", width, predictor_width)
    return {name: {f"module.backbone.{key}": value for key, value in part.items()} for name, part in parts.items()}


def build_vjepa2(seed=0, **settings):
    """Return a `VJEPA2Model` with distinct mask tokens, and attention sharp enough to depend on position."""
    from transformers import VJEPA2Config, VJEPA2Model

    tiny = {
        "crop_size": 48, "hidden_size": 36, "num_attention_heads": 3, "num_hidden_layers": 2,
        "pred_hidden_size": 24, "pred_num_attention_heads": 2, "pred_num_hidden_layers": 2,
    }  # fmt: skip
    with torch.device("meta"):
        model = VJEPA2Model(VJEPA2Config(**tiny | settings))
    state = RandomStateDict(seed)
    for key, tensor in model.state_dict().items():
        scale = (3 / tensor[0].numel()) ** 0.5 if tensor.ndim > 1 else 0.5
        state.add_uniform(key, *tensor.shape, scale=scale, centre=float("norm" in key and key.endswith("weight")))
    model.load_state_dict(state, assign=True)
    return model.eval()


def save_checkpoint(content, path):
    torch.save(content, path)
    return path
