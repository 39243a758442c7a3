"""The built-in forecasters, controls and encoders. The driving adapters are in `planners` and `simulation`."""

import wmeval_sdk as wm


@wm.hookimpl
def wmeval_adapters() -> wm.Entries:
    """Register the forecasting adapters."""
    return {
        "copy-last": (f"{__name__}.baselines:CopyLast", "Baseline: repeats the last context frame."),
        "extrapolate": (
            f"{__name__}.baselines:Extrapolate",
            "Baseline: extrapolates features linearly.",
        ),
        "dino-foresight": (
            f"{__name__}.dino_foresight.adapter:DinoForesight",
            "DINO-Foresight: predicts DINOv2 features, a frame at a time.",
        ),
        "vjepa": (f"{__name__}.vjepa.adapters:VJepa", "V-JEPA ViT-L or ViT-H: predicts its own features."),
        "vjepa2": (f"{__name__}.vjepa.adapters:VJepa2", "V-JEPA 2, through transformers: predicts its own features."),
        "cosmos": (
            f"{__name__}.cosmos.autoregressive:Cosmos",
            "Cosmos 4B or 12B, autoregressive: generates frames in a separate Python environment.",
        ),
        "cosmos-predict": (
            f"{__name__}.cosmos.diffusion:CosmosPredict",
            "Cosmos video-to-world diffusion, through diffusers: generates frames.",
        ),
        "diffusers": (
            f"{__name__}.diffusers_pipeline:Diffusers",
            "Any image-to-video or video-to-video pipeline of diffusers: generates frames.",
        ),
        "external": (
            f"{__name__}.external:External",
            "Declares the constraints of an external model, for wmeval export.",
        ),
        "frozen": (f"{__name__}.controls:Frozen", "Control: repeats the first ground-truth frame."),
        "shuffled": (f"{__name__}.controls:Shuffled", "Control: ground-truth frames in random order."),
        "flickering": (f"{__name__}.controls:Flickering", "Control: ground truth with alternating gain."),
        "blurred": (f"{__name__}.controls:Blurred", "Control: ground-truth frames with Gaussian blur."),
    }


@wm.hookimpl
def wmeval_extractors() -> wm.Entries:
    """Register the DINOv2 and timm extractors."""
    return {
        "dinov2": (f"{__name__}.dinov2:DinoV2", "DINOv2 with registers: features of each patch."),
        "dinov2-pooled": (f"{__name__}.dinov2:PooledDinoV2", "DINOv2 with registers: the class token."),
        "timm": (f"{__name__}.timm_models:Timm", "Any timm model: its last feature map."),
        "timm-pooled": (f"{__name__}.timm_models:PooledTimm", "Any timm model: the input of its classifier."),
    }
