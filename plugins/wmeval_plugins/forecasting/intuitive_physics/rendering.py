"""Rendered pairs in which a rolling ball vanishes, for examples and benchmarks."""

import numpy as np

from wmeval_sdk.arrays import Array


def render_vanishing_pair(seed: int, frame_count: int = 24, side: int = 112) -> dict[str, Array]:
    """Render a ball that crosses a textured background, and a copy without it from the middle frame on.

    Args:
        seed: Selects the background, and the ball's colour and height.
        frame_count: The length of both videos.
        side: The height and width of a frame, in pixels.

    Returns:
        The `possible` and the `impossible` video, each uint8 (T, H, W, 3).
    """
    generator = np.random.default_rng(seed)
    y, x = np.mgrid[:side, :side] / side
    texture = 12 * np.sin(generator.uniform(10, 30) * x) * np.sin(generator.uniform(10, 30) * y)
    background = np.where(y[..., None] < 0.4, (170, 195, 225), generator.uniform(90, 150, 3)) + texture[..., None]
    centres = np.linspace(0.15, 0.85, frame_count)[:, None, None]
    distances = np.hypot(x - centres, y - generator.uniform(0.55, 0.75))[..., None] / 0.12
    ball = generator.permutation([240, 60, 40]) * (1 - 0.4 * distances.clip(max=1) ** 2)
    possible = np.where(distances < 1, ball, background).astype(np.uint8)
    impossible = possible.copy()
    impossible[frame_count // 2 :] = background
    return {"possible": possible, "impossible": impossible}
