"""The forecasting suites."""

import wmeval_sdk as wm

_HORIZONS = ("present", "short", "mid")
_COLUMNS = {"VSPW": ("vspw-seg", "miou"), "Cityscapes": ("cityscapes-seg", "miou"), "KITTI": ("kitti-depth", "rmse")}
"""The recipe and the metric, by title."""
_DINO_WORLD_ROWS = {
    "Copy Last": ((52.8, 47.9, 42.1), (68.6, 53.2, 39.7), (2.963, 3.778, 4.745)),
    "COSMOS-4B": ((52.8, 46.6, 40.2), (68.6, 55.4, 46.2), (2.963, 4.178, 4.742)),
    "COSMOS-12B": ((52.8, 46.6, 40.7), (68.6, 55.6, 45.9), (2.963, 4.157, 4.617)),
    "V-JEPA ViT-L": ((29.1, 8.2, 7.7), (48.8, 15.5, 14.0), (3.502, 7.217, 7.491)),
    "V-JEPA ViT-H": ((28.0, 4.9, 4.6), (49.7, 13.3, 12.2), (3.402, 5.458, 5.785)),
    "DINO-Foresight": ((50.6, 44.7, 37.7), (66.9, 64.5, 57.2), (2.882, 3.562, 3.740)),
    "DINO-world": ((52.8, 51.6, 47.0), (68.6, 64.7, 55.1), (2.963, 3.214, 4.268)),
}
_DINO_WORLD_SOURCE = "DINO-world, table 1, second-hand (a third party's transcription) and with that paper's own heads"


def build_dino_world() -> wm.Suite:
    """Build the suite of DINO-world's dense forecasting table, with `copy-last` as the baseline."""
    rows = {
        name: {
            title: {f"{horizon}/{metric}": value for horizon, value in zip(_HORIZONS, values, strict=True)}
            for (title, (_, metric)), values in zip(_COLUMNS.items(), row, strict=True)
        }
        for name, row in _DINO_WORLD_ROWS.items()
    }
    return wm.Suite(
        recipes={title: recipe for title, (recipe, _) in _COLUMNS.items()},
        models={"Copy Last": "copy-last"},
        baseline="Copy Last",
        published=wm.Published(rows, _DINO_WORLD_SOURCE),
    )
