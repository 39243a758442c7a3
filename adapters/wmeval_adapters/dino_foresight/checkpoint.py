"""DINO-Foresight's Lightning checkpoints and PCA files, read without running their code."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from timm.models.vision_transformer import VisionTransformer, checkpoint_filter_fn
from torch import Tensor

import wmeval_sdk as wm
from wmeval_adapters.checkpoints import StateDict, get_required
from wmeval_adapters.dino_foresight.networks import Encoder, Predictor
from wmeval_adapters.dinov2 import DinoV2
from wmeval_sdk.storage import load_tensors

_PCA_KEYS = ("mean", "std", "pca_mean", "pca_components")
# Training flags that change what the network computes, with the values of the published models.
_REQUIRED_FLAGS = {
    "feature_extractor": "dino",
    "masking": "simple_replace",
    "output_activation": "none",
    "seperable_window_size": 1,
    "crop_feats": False,
    "sliding_window_inference": False,
}


class _PickleStub:
    """Replaces the class of a pickled object, and only stores its attributes."""


def read_pca(path: Path) -> dict[str, Tensor]:
    """Read a pickled scikit-learn PCA and the preceding standardisation, as tensors under their checkpoint keys."""
    content = load_tensors(path, [(_PickleStub, "sklearn.decomposition._pca.PCA")])
    model = getattr(get_required(content, "pca_model", path), "__dict__", None)
    lookups = [(content, "mean"), (content, "std"), (model, "mean_"), (model, "components_")]
    return {
        key: torch.tensor(get_required(*lookup, path)).float() for key, lookup in zip(_PCA_KEYS, lookups, strict=True)
    }


@attrs.frozen
class Checkpoint:
    """The tensors of a checkpoint, and the arguments that it was trained with."""

    state: StateDict
    arguments: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path) -> Checkpoint:
        """Read `path`, and reject a checkpoint whose training flags select another architecture."""
        content = load_tensors(path)
        state = StateDict(get_required(content, "state_dict", path), path)
        arguments = get_required(get_required(content, "hyper_parameters", path), "args", path)
        arguments = arguments if isinstance(arguments, Mapping) else getattr(arguments, "__dict__", {})
        arguments = {
            name: value.tolist() if isinstance(value, np.ndarray | np.generic) else value
            for name, value in arguments.items()
        }
        for flag, value in _REQUIRED_FLAGS.items():
            if arguments.get(flag, value) != value:
                raise wm.UserError(
                    f"{path} was trained with {flag}={arguments[flag]!r}, and dino-foresight implements "
                    f"{flag}={value!r}. Wrap that model in a custom wm.LatentAdapter."
                )
        return cls(state, arguments)

    @property
    def training_size(self) -> tuple[int, int]:
        """(H, W) of the frames that its position tables cover."""
        height, width = (self.state.get_shape(f"maskvit.pos_embd.emb.d_{axis}")[0] * DinoV2.patch for axis in (1, 2))
        return height, width

    @property
    def has_pca(self) -> bool:
        """Whether the checkpoint contains a PCA."""
        return "pca_components" in self.state.tensors

    @property
    def has_backbone(self) -> bool:
        """Whether the checkpoint contains DINOv2's weights."""
        return bool(self.state.select_prefix("dino_v2."))

    def add_pca(self, path: Path) -> Checkpoint:
        """Return a copy with the PCA in `path`, which must equal any PCA in the checkpoint."""
        pca, tensors = read_pca(path), self.state.tensors
        if not all(torch.equal(tensors[key].float(), pca[key]) for key in pca if key in tensors):
            raise wm.UserError(
                f"{self.state.path} contains another PCA than {path}. Omit {wm.format_setting('model.pca')}."
            )
        return attrs.evolve(self, state=StateDict({**tensors, **pca}, self.state.path))

    def build_backbone(self, head_count: int | None) -> Any:
        """Build the checkpoint's DINOv2 as a timm network. `head_count` defaults to width / 64."""
        path = self.state.path
        if not self.has_backbone:
            raise wm.UserError(
                f"{path} contains no backbone. For ViT-B, set {wm.format_setting('model.backbone', 'dinov2')}."
            )
        state = StateDict(self.state.select_prefix("dino_v2."), path)
        _, register_count, width = state.get_shape("register_tokens")
        if width % (head_count or 64):
            raise wm.UserError(
                f"The backbone in {path} is {width} wide, and no file records its number of attention heads. "
                f"Set it with {wm.format_setting('model.backbone_heads', 'N')}."
            )
        with torch.device("meta"):
            network = VisionTransformer(
                img_size=math.isqrt(state.get_shape("pos_embed")[1] - 1) * DinoV2.patch, patch_size=DinoV2.patch,
                embed_dim=width, depth=state.count_children("blocks"), num_heads=head_count or width // 64,
                init_values=1e-5, reg_tokens=register_count, no_embed_class=True, num_classes=0,
                dynamic_img_size=True,
            )  # fmt: skip
        return StateDict(checkpoint_filter_fn(dict(state.tensors), network), path).build_network(lambda: network)

    def build_encoder(self, backbone: Any) -> Encoder:
        """Build the encoder that applies the checkpoint's PCA to the features of `backbone`."""
        path, tensors = self.state.path, self.state.tensors
        if not self.has_pca:
            raise wm.UserError(
                f"{path} contains no PCA. Set the one that it was trained on with "
                f"{wm.format_setting('model.pca', 'PATH')}."
            )
        layers, depth = get_required(self.arguments, "d_layers", path), len(backbone.blocks)
        layers = range(depth - layers, depth) if isinstance(layers, int) else sorted(layers)  # as DINOv2 reads it
        state = StateDict({key: tensors[key] for key in _PCA_KEYS if key in tensors}, path)
        encoder = state.build_network(
            lambda: Encoder(layers, backbone.embed_dim, self.state.get_shape("embed.weight")[1])
        )
        encoder.backbone = backbone
        return encoder

    def build_predictor(self) -> Predictor:
        """Build the predictor from all keys except those of the encoder and of an attached DPT head."""
        excluded_prefixes = {"dino_v2", "head", *_PCA_KEYS}
        tensors = {
            key: tensor for key, tensor in self.state.tensors.items() if key.partition(".")[0] not in excluded_prefixes
        }
        state = StateDict(tensors, self.state.path)
        width, component_count = state.get_shape("embed.weight")
        return state.build_network(
            lambda: Predictor(
                grid=[state.get_shape(f"maskvit.pos_embd.emb.d_{axis}")[0] for axis in range(3)],
                component_count=component_count,
                width=width,
                depth=state.count_children("maskvit.transformer.layers"),
                head_count=get_required(self.arguments, "heads", state.path),
                is_factorised=state.count_children("maskvit.transformer.layers.0") == 3,
                has_bias="maskvit.fc_out.bias" in tensors,
            )
        )
