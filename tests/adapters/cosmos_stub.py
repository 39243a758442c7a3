"""A stub of NVIDIA's package that asserts the real one's input contract. The worker imports it.

Frame i of its output is the last context frame with i in its first pixel. The file `script` beside the package
lists the action for each call, starting with the constructor.
"""

import dataclasses
import json
import os
import signal
import time
from pathlib import Path

import numpy as np
import torch

DECODER = ("model.pt", "aux_vars.pt")
TOKENIZER = ("encoder.jit", "decoder.jit")
CONTINUOUS_TOKENIZER = (*TOKENIZER, "mean_std.pt")
FILES = {
    "cosmos_predict1.autoregressive": [
        "Cosmos-Predict1-4B/model.pt",
        "Cosmos-Predict1-12B/model.pt",
        *(f"Cosmos-Tokenize1-DV8x16x16-720p/{name}" for name in TOKENIZER),
        *(f"Cosmos-Predict1-7B-Decoder-DV8x16x16ToCV8x8x8-720p/{name}" for name in DECODER),
        *(f"Cosmos-Tokenize1-CV8x8x8-720p/{name}" for name in CONTINUOUS_TOKENIZER),
    ],
    "cosmos1.models.autoregressive": [
        "Cosmos-1.0-Autoregressive-4B/model.pt",
        "Cosmos-1.0-Autoregressive-12B/model.pt",
        *(f"Cosmos-1.0-Tokenizer-DV8x16x16/{name}" for name in TOKENIZER),
        *(f"Cosmos-1.0-Diffusion-7B-Decoder-DV8x16x16ToCV8x8x8/{name}" for name in DECODER),
        *(f"Cosmos-1.0-Tokenizer-CV8x8x8/{name}" for name in CONTINUOUS_TOKENIZER),
    ],
}


def install_package(repository, package="cosmos_predict1.autoregressive", script=()):
    """Write the package and its checkpoints."""
    for module in ("inference/world_generation_pipeline.py", "configs/inference/inference_config.py"):
        path = repository.joinpath(*package.split("."), module)
        path.parent.mkdir(parents=True)
        path.write_text(Path(__file__).read_text())
    for name in FILES[package]:
        (repository / "checkpoints" / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / "checkpoints" / name).write_text(name)
    (repository / "script").write_text(" ".join(script))
    return repository


def read_calls(repository):
    """Return the recorded calls, in order."""
    return [json.loads(line) for line in (repository / "calls").read_text().splitlines()]


def _record_call(**call):
    with Path("calls").open("a") as log:  # by a relative path, as the real decoder finds its configuration
        print(json.dumps({"pid": os.getpid(), **call}), file=log)
    print("[INFO] the real pipeline logs to standard output")
    action = dict(enumerate(Path("script").read_text().split(), start=1)).get(len(read_calls(Path())))
    if action == "raise":
        raise RuntimeError("CUDA out of memory")
    if action == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if action == "hang":
        time.sleep(600)
    return action


@dataclasses.dataclass
class SamplingConfig:
    temperature: float = 0.6
    top_p: float = 0.9
    compile_sampling: bool = True
    echo: bool = False


class ARBaseGenerationPipeline:
    def __init__(
        self,
        inference_type,
        checkpoint_dir,
        checkpoint_name,
        has_text_input=False,
        offload_network=False,
        offload_tokenizer=False,
        disable_diffusion_decoder=False,
        offload_guardrail_models=False,
        offload_diffusion_decoder=False,
        **extra_options,
    ):
        assert set(extra_options) <= ({"disable_guardrail", "parallel_size"} if "predict1" in __name__ else set())
        assert inference_type == "base"
        assert not has_text_input
        assert Path(checkpoint_dir, checkpoint_name, "model.pt").is_file()
        offloads = [offload_network, offload_tokenizer, offload_guardrail_models, offload_diffusion_decoder]
        _record_call(name=checkpoint_name, offloads=offloads, decoder=not disable_diffusion_decoder, **extra_options)

    def generate(self, inp_vid, sampling_config, num_input_frames=9, seed=0):
        assert inp_vid.shape == (1, 3, 33, 640, 1024)
        assert inp_vid.dtype == torch.float32
        assert num_input_frames in (1, 9)
        np.random.seed(seed)
        frames = inp_vid[0].transpose(0, 1)[:, :, ::4, ::4]
        assert frames.abs().max() <= 1
        assert (frames[num_input_frames:] == frames[num_input_frames - 1]).all()
        action = _record_call(
            seed=seed,
            sampling=[sampling_config.temperature, sampling_config.top_p],
            corners=frames[:num_input_frames, :, 0, 0].tolist(),
        )
        if action == "block":
            return None
        last = ((inp_vid[0, :, num_input_frames - 1] + 1) * 127.5).round().byte().permute(1, 2, 0)
        video = np.repeat(last.contiguous().numpy()[None], 33, axis=0)
        video[:, 0, 0] = np.arange(33)[:, None]
        return video if sampling_config.echo and action != "shorten" else video[num_input_frames:]
