import attrs
import numpy as np
import torch

import wmeval_sdk as wm
from wmeval_sdk.media import ArrayVideo, Video


@attrs.frozen(eq=False)
class Bounce(wm.Episode):
    video: Video


@attrs.frozen(kw_only=True)
class Squares(wm.Dataset):
    count: int = 20

    def episodes(self):
        for seed in range(self.count):
            random = np.random.RandomState(seed)
            start, velocity = random.randint(8, 48, size=2), random.randint(-3, 4, size=2)
            corners = 56 - np.abs(56 - np.abs(start + velocity * np.arange(10)[:, None]))
            frames = np.zeros((10, 64, 64, 3), np.uint8)
            for frame, (y, x) in zip(frames, corners, strict=True):
                frame[y : y + 8, x : x + 8] = 255
            bounces = (corners[-1] != start + 9 * velocity).any()
            yield Bounce(f"square-{seed}", ArrayVideo(frames), tags={"bounces": "yes" if bounces else "no"})


def compute_centroids(frames):
    """Return the brightness centroids (T, 2) of frames (T, 3, H, W)."""
    brightness = frames.float().sum(1)
    profiles = brightness.sum(2), brightness.sum(1)
    moments = [(profile * torch.arange(profile.shape[1], device=frames.device)).sum(1) for profile in profiles]
    return torch.stack(moments, dim=1) / torch.stack([profile.sum(1) for profile in profiles], dim=1)


class Shift(wm.PixelAdapter):
    constraints = wm.Constraints(context=2, spacing=1)

    def forecast(self, past, steps):
        clips = []
        for frames in past.frames:
            down, right = compute_centroids(frames).diff(dim=0)[0].round().int().tolist()
            clips.append(
                torch.stack([frames[-1].roll((step * down, step * right), (1, 2)) for step in range(1, steps + 1)])
            )
        return torch.stack(clips)


@wm.mean_metric(better="lower", unit="px")
def position_error(paired_frames):
    return [
        (compute_centroids(generated) - compute_centroids(real)).norm(dim=1).mean() for generated, real in paired_frames
    ]


def bouncing():
    return wm.Recipe(dataset="squares", task="video-generation", metrics=["position_error", "ssim"])
