"""Runs NVIDIA's autoregressive pipeline. A script for Cosmos's Python 3.10, where wmeval is not installed.

The arguments are a directory and JSON settings, and each line of standard input is one request. Frames are exchanged
as files in the directory, because the pipeline's libraries print to both output streams.
"""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import torch

CLIP_FRAME_COUNT = 33


def serve_requests(directory: Path, settings: str) -> None:
    """Build the pipeline, and generate until standard input closes."""
    package, arguments, sampling = json.loads(settings)
    pipelines = importlib.import_module(f"{package}.inference.world_generation_pipeline")
    configs = importlib.import_module(f"{package}.configs.inference.inference_config")
    torch._C._jit_set_texpr_fuser_enabled(False)  # as NVIDIA's script does
    pipeline = pipelines.ARBaseGenerationPipeline(inference_type="base", **arguments)
    # Without echo, the context's tokens are dropped and every frame shifts.
    config = configs.SamplingConfig(echo=True, compile_sampling=True, **sampling)
    (directory / "done").touch()

    for line in sys.stdin:
        seed, step_count = json.loads(line)
        context = torch.from_numpy(np.load(directory / "context.npy")) / 255 * 2 - 1  # (T, 3, H, W)
        context_count = len(context)
        clip = context[torch.arange(CLIP_FRAME_COUNT).clamp(max=context_count - 1)].transpose(0, 1)[None]
        video = pipeline.generate(inp_vid=clip, sampling_config=config, num_input_frames=context_count, seed=seed)
        if video is not None:  # None means that the guardrail blocked it
            if len(video) != CLIP_FRAME_COUNT:
                raise ValueError(f"The pipeline returned {len(video)} frames, not {CLIP_FRAME_COUNT}.")
            np.save(directory / "generated.npy", video[context_count : context_count + step_count])
        (directory / "done").touch()


if __name__ == "__main__":
    sys.path[0] = str(Path.cwd())  # NVIDIA's repository, instead of this script's directory
    serve_requests(Path(sys.argv[1]), sys.argv[2])
