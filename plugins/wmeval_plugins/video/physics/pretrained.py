"""Loading of transformers networks from pinned or local files."""

import importlib.util
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

import wmeval_sdk as wm
from wmeval_sdk.storage import load_tensors, strip_wrapper_prefixes

IMAGENET_STATISTICS = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
"""The mean and standard deviation of each channel."""


@attrs.frozen(kw_only=True)
class PretrainedNetwork:
    """A network that is published as config.json and model.safetensors."""

    name: str
    class_name: str
    """Its class in transformers."""
    repository: str
    checksums: Mapping[str, str]
    """The SHA-256 of the configuration and of the weights, by file name."""
    option: str
    """The option that names a local directory instead of the repository."""

    def import_transformers(self) -> Any:
        """Import transformers, or raise `Unavailable`."""
        return wm.import_extra("transformers", extra="transformers", feature=f"The network {self.name}")

    def check_installed(self) -> None:
        """Raise `Unavailable` if transformers is missing, without importing it."""
        if importlib.util.find_spec("transformers") is None:
            self.import_transformers()

    def list_weights(self, checkpoint: Path | None) -> list[wm.Weights]:
        """Return the configuration and the weights, in the directory `checkpoint` or else in the repository."""
        if checkpoint:
            return [wm.Weights(checkpoint / file) for file in self.checksums]
        return [wm.Weights(f"{self.repository}/{file}", sha256, self.option) for file, sha256 in self.checksums.items()]

    def read_config(self, checkpoint: Path | None) -> dict[str, Any]:
        """Return the content of config.json."""
        config, _ = self.list_weights(checkpoint)
        try:
            return dict(json.loads(config.fetch().read_bytes()))
        except (TypeError, ValueError) as error:
            raise wm.UserError(
                f"{config.sources[0]} is not a {self.name} configuration ({error}). Save it again."
            ) from error

    def load_network(self, checkpoint: Path | None) -> Any:
        """Return the frozen network, or raise `UserError` if a tensor is missing, unexpected or of another shape."""
        transformers = self.import_transformers()
        network_class, path = getattr(transformers, self.class_name), self.list_weights(checkpoint)[1].fetch()
        state = strip_wrapper_prefixes(load_tensors(path))
        state = {key: value for key, value in state.items() if not key.endswith("num_batches_tracked")}
        config = network_class.config_class.from_dict(self.read_config(checkpoint))
        has_progress_bars = transformers.logging.is_progress_bar_enabled()
        transformers.logging.disable_progress_bar()
        network, report = network_class.from_pretrained(
            None, config=config, state_dict=state, ignore_mismatched_sizes=True, output_loading_info=True
        )
        if has_progress_bars:
            transformers.logging.enable_progress_bar()
        if problems := [f"{kind}: {wm.first_few(sorted(keys))}" for kind, keys in report.items() if keys]:
            raise wm.UserError(
                f"{path} is not a checkpoint of this {self.name} ({'; '.join(problems)}). Check `{self.option}`."
            )
        return network.eval().requires_grad_(False)
