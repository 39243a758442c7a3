"""Reference implementations of the latent models, from their descriptions, for one sample at a time.

They share no code with the adapters. Frames are (T, 3, H, W) in [0, 1], and features are (h, w, C).
"""

import math

import torch
from torch.nn import functional


def normalize(frames):
    return (frames - torch.tensor([0.485, 0.456, 0.406])[:, None, None]) / torch.tensor([0.229, 0.224, 0.225])[
        :, None, None
    ]


def apply_linear(state, name, x, separator="."):
    return functional.linear(x, state[f"{name}{separator}weight"], state[f"{name}{separator}bias"])


def apply_norm(state, name, x, eps=1e-6):
    return functional.layer_norm(x, x.shape[-1:], state[f"{name}.weight"], state[f"{name}.bias"], eps)


def apply_attention(qkv, head_count):
    """Map (B, L, 3 D) to (B, L, D)."""
    query, key, value = qkv.unflatten(-1, (3, head_count, -1)).permute(2, 0, 3, 1, 4)
    return functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


def iterate_blocks(state, name, x, head_count):
    """Yield the output of each block."""
    index = 0
    while f"{(block := f'{name}.{index}')}.norm1.weight" in state:
        attended = apply_attention(
            apply_linear(state, f"{block}.attn.qkv", apply_norm(state, f"{block}.norm1", x)), head_count
        )
        x = x + state.get(f"{block}.ls1.gamma", 1) * apply_linear(state, f"{block}.attn.proj", attended)
        hidden = functional.gelu(apply_linear(state, f"{block}.mlp.fc1", apply_norm(state, f"{block}.norm2", x)))
        x = x + state.get(f"{block}.ls2.gamma", 1) * apply_linear(state, f"{block}.mlp.fc2", hidden)
        index += 1
        yield x


class DinoForesight:
    def __init__(self, checkpoint):
        self.state, self.arguments = checkpoint["state_dict"], checkpoint["hyper_parameters"]["args"]
        self.width = len(self.state["dino_v2.norm.weight"])

    def extract_layers(self, frame):
        state = self.state
        weight, bias = state["dino_v2.patch_embed.proj.weight"], state["dino_v2.patch_embed.proj.bias"]
        patches = functional.conv2d(normalize(frame)[None], weight, bias, stride=14)
        first, table = state["dino_v2.pos_embed"].split([1, 37**2], dim=1)
        table = functional.interpolate(
            table.mT.unflatten(2, (37, 37)), patches.shape[2:], mode="bicubic", antialias=True
        )
        x = torch.cat([state["dino_v2.cls_token"] + first, state["dino_v2.register_tokens"]], dim=1)
        x = torch.cat([x, (patches + table).flatten(2).mT], dim=1)
        outputs = list(iterate_blocks(state, "dino_v2.blocks", x, self.width // 64))
        layers = [apply_norm(state, "dino_v2.norm", outputs[index])[0, 5:] for index in self.arguments.d_layers]
        return torch.cat(layers, dim=-1).unflatten(0, patches.shape[2:])

    def project(self, frame):
        state = self.state
        return ((self.extract_layers(frame) - state["mean"]) / state["std"] - state["pca_mean"]) @ state[
            "pca_components"
        ].T

    def restore(self, components):
        state = self.state
        features = (components @ state["pca_components"] + state["pca_mean"]) * state["std"] + state["mean"]
        return features[..., -self.width :]

    def attend(self, name, x):
        qkv = apply_linear(
            self.state, f"{name}.fn.mha.in_proj", apply_norm(self.state, f"{name}.norm", x, 1e-5), separator="_"
        )
        return x + apply_linear(self.state, f"{name}.fn.mha.out_proj", apply_attention(qkv, self.arguments.heads))

    def predict_next(self, context):
        state, (rows, columns, _) = self.state, context[0].shape
        x = apply_linear(state, "embed", torch.stack(context))
        x = torch.cat([x, state["replace_vector"][0].expand_as(x[:1])])
        tables = [state[f"maskvit.pos_embd.emb.d_{axis}"] for axis in range(3)]
        tables = [
            functional.interpolate(t.T[None], n, mode="linear")[0].T for t, n in zip(tables, x.shape, strict=False)
        ]
        indices = torch.cartesian_prod(*map(torch.arange, x.shape[:3])).T
        x = x.flatten(1, 2) + torch.cat(
            [t[axis_indices] for t, axis_indices in zip(tables, indices, strict=True)], -1
        ).view(5, rows * columns, -1)
        index = 0
        while f"{(layer := f'maskvit.transformer.layers.{index}')}.0.norm.weight" in state:
            if f"{layer}.2.norm.weight" in state:
                x, last = self.attend(f"{layer}.1", self.attend(f"{layer}.0", x.transpose(0, 1)).transpose(0, 1)), 2
            else:
                x, last = self.attend(f"{layer}.0", x.flatten(0, 1)[None]).view(x.shape), 1
            hidden = functional.gelu(
                apply_linear(state, f"{layer}.{last}.fn.net.0", apply_norm(state, f"{layer}.{last}.norm", x, 1e-5))
            )
            x = x + apply_linear(state, f"{layer}.{last}.fn.net.3", hidden)
            index += 1
        return apply_linear(state, "maskvit.fc_out", x)[-1].view(rows, columns, -1)

    def extract_features(self, frame):
        return self.restore(self.project(frame))

    def forecast(self, frames, steps):
        context = [self.project(frame) for frame in frames]
        for _ in range(steps):
            context = [*context[1:], self.predict_next(context)]
        return self.restore(context[-1])


class VJepa:
    def __init__(self, checkpoint, head_count):
        self.online, self.target, self.predictor = (
            {key.removeprefix("module.backbone."): value for key, value in checkpoint[name].items()}
            for name in ("encoder", "target_encoder", "predictor")
        )
        self.head_count = head_count

    def transform(self, state, prefix, x):
        """Add positions to `x` (t, h, w, C), and apply the blocks and the final norm."""
        table = state[f"{prefix}pos_embed"]
        side = math.isqrt(table.shape[1] // 8)
        table = functional.interpolate(table.view(8, side, side, -1).permute(0, 3, 1, 2), x.shape[1:3], mode="bilinear")
        tokens = (x + table.permute(0, 2, 3, 1)[: len(x)]).flatten(0, 2)[None]
        *_, last = iterate_blocks(state, f"{prefix}blocks", tokens, self.head_count)
        return apply_norm(state, f"{prefix}norm", last).reshape(x.shape)

    def encode(self, state, frames):
        weight, bias = state["patch_embed.proj.weight"], state["patch_embed.proj.bias"]
        tubelets = functional.conv3d(normalize(frames).transpose(0, 1), weight, bias, stride=(2, 16, 16))
        return self.transform(state, "", tubelets.movedim(0, -1))

    def extract_features(self, frame):
        tokens = self.encode(self.target, torch.stack([frame, frame]))[0]
        return functional.layer_norm(tokens, tokens.shape[-1:])

    def forecast(self, frames, steps):
        state = self.predictor
        context = apply_linear(state, "predictor_embed", self.encode(self.online, frames))
        masks = state["mask_tokens.0"].expand((steps + 1) // 2, *context.shape[1:])
        return apply_linear(
            state, "predictor_proj", self.transform(state, "predictor_", torch.cat([context, masks]))[-1]
        )


class VJepa2:
    """The encoder and predictor of transformers, which are correct for square frames of the configured size."""

    def __init__(self, model, mask_token=0):
        self.model = model
        tokens = model.predictor.embeddings.mask_tokens.data
        tokens[:] = tokens[mask_token].clone()

    def extract_features(self, frame):
        tokens = self.model.encoder(normalize(torch.stack([frame, frame]))[None]).last_hidden_state[0]
        return functional.layer_norm(tokens, tokens.shape[-1:]).unflatten(0, (frame.shape[1] // 16, -1))

    def forecast(self, frames, steps):
        context = self.model.encoder(normalize(frames)[None]).last_hidden_state
        context_token_count, tubelet_token_count = context.shape[1], context.shape[1] // (len(frames) // 2)
        token_indices = torch.arange(context_token_count + (steps + 1) // 2 * tubelet_token_count)[None]
        predicted = self.model.predictor(
            context, [token_indices[:, :context_token_count]], [token_indices[:, context_token_count:]]
        ).last_hidden_state
        return predicted[0, -tubelet_token_count:].unflatten(0, (frames.shape[2] // 16, -1))
