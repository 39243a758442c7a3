"""The linear head (batch norm, then linear) and its file."""

from collections.abc import Mapping
from pathlib import Path

import attrs
import safetensors
import torch
from torch import Tensor

import wmeval_sdk as wm
from wmeval_plugins.forecasting.clips import format_head_setting
from wmeval_plugins.forecasting.feature_encoder import FeatureEncoder
from wmeval_plugins.forecasting.probe import PROBE_KEYS, Probe
from wmeval_sdk.storage import check_format

FORMAT = 1
NORM_EPS = 1e-5
TENSOR_KEYS = ("norm.weight", "norm.bias", "norm.running_mean", "norm.running_var", "linear.weight", "linear.bias")


def _format_remedy() -> str:
    return f"Pass a head trained for this run, or omit {format_head_setting()} to train one."


@attrs.frozen(eq=False)
class Head:
    """The tensors of `TENSOR_KEYS`, in that order.

    Attributes:
        scale: (D,) The batch norm's weight.
        shift: (D,) The batch norm's bias.
        mean: (D,) The mean of the training features.
        variance: (D,) The variance of the training features.
        weight: (outputs, D) The linear layer's weight.
        bias: (outputs,) The linear layer's bias.
    """

    scale: Tensor
    shift: Tensor
    mean: Tensor
    variance: Tensor
    weight: Tensor
    bias: Tensor

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the tensors by their keys in a head file."""
        return dict(zip(TENSOR_KEYS, attrs.astuple(self, recurse=False), strict=True))

    def __call__(self, features: Tensor) -> Tensor:
        """Map `features` (..., D) to (..., outputs). The norm is folded into the linear layer, which saves a pass."""
        if features.shape[-1] != self.weight.shape[1]:
            raise wm.UserError(
                f"The head reads {self.weight.shape[1]} features, and the encoder returns {features.shape[-1]}. "
                + _format_remedy()
            )
        gain = self.scale * torch.rsqrt(self.variance + NORM_EPS)
        offset = self.bias + self.weight @ (self.shift - self.mean * gain)
        return torch.nn.functional.linear(features, self.weight * gain, offset)


def read_head(path: Path, expected: Mapping[str, str], output_count: int, device: torch.device) -> Head:
    """Read and validate a head file.

    Args:
        path: A safetensors file with the keys of `TENSOR_KEYS`.
        expected: The run's metadata: `classes`, and any of `task`, `encoder` and `encoder_signature`.
        output_count: The expected number of outputs.
        device: The device of the returned tensors.

    Returns:
        The head, in float32.

    Raises:
        UserError: If the file is not a head, or its shapes or metadata contradict the expected ones.
    """
    remedy = _format_remedy()
    try:
        with safetensors.safe_open(path, "pt") as file:
            actual = file.metadata() or {}
            head = Head(*(file.get_tensor(key).to(device, torch.float32) for key in TENSOR_KEYS))
    except (OSError, safetensors.SafetensorError) as error:
        raise wm.UserError(
            f"{path} is not a head ({error}). It must be a safetensors file with the keys {', '.join(TENSOR_KEYS)}."
        ) from error
    check_format(actual.get("format", 1), FORMAT, path)
    feature_shape = head.weight.shape[-1:]
    shapes = [tuple(tensor.shape) for tensor in head.to_tensors().values()]
    if shapes != [*[feature_shape] * 4, (len(head.bias), *feature_shape), head.bias.shape[:1]]:
        raise wm.UserError(f"The tensors of {path} have inconsistent shapes: {shapes}. {remedy}")
    if not all(tensor.isfinite().all() for tensor in head.to_tensors().values()):
        raise wm.UserError(f"{path} contains NaN or infinity. {remedy}")
    for key in ("task", "encoder"):
        if key in expected and actual.get(key, expected[key]) != expected[key]:
            raise wm.UserError(f"{path} is a head for the {key} {actual[key]}, not {expected[key]}. {remedy}")
    if len(head.bias) != output_count:
        raise wm.UserError(f"{path} is a head for {len(head.bias)} classes, and the data has {output_count}. {remedy}")
    if actual.get("classes", expected["classes"]) != expected["classes"]:
        raise wm.UserError(f"{path} is a head for other classes: {actual['classes'][:80]}. {remedy}")
    # Two adapters may store the weights of one encoder differently, so only signatures of one provider are compared.
    signature, expected_signature = actual.get("encoder_signature", ""), expected.get("encoder_signature", "")
    has_same_provider = signature.rpartition(":")[0] == expected_signature.rpartition(":")[0]
    if expected_signature and has_same_provider and signature != expected_signature:
        raise wm.UserError(f"{path} is a head for other weights of the encoder {expected['encoder']}. {remedy}")
    return head


def check_probe(path: Path, encoder: FeatureEncoder) -> None:
    """Check that the encoder still returns the features that a head was trained on, if its file has a probe.

    Args:
        path: A file that `read_head` accepts.
        encoder: The loaded encoder.

    Raises:
        UserError: If the encoder's output on the probe input differs from the stored one.
    """
    with safetensors.safe_open(path, "np") as file:
        stored = Probe.from_arrays({key: file.get_tensor(key) for key in {*PROBE_KEYS} & {*file.keys()}})
    if stored and not stored.matches(Probe.measure(encoder, stored.size)):
        raise wm.UserError(
            f"{path} was trained on other features: the output of the encoder {encoder.name} on a fixed probe input "
            f"has changed, so its code, settings or weights differ. {_format_remedy()}"
        )
