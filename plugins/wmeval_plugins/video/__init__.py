"""Video quality: distances between sets, temporal consistency, and similarity to the real future."""

import wmeval_sdk as wm


def _qualify_entries(table: dict[str, tuple[str, str]]) -> wm.Entries:
    return {name: (f"{__name__}.{target}", summary) for name, (target, summary) in table.items()}


@wm.hookimpl
def wmeval_recipes() -> wm.Entries:
    """Register the video recipes."""
    return _qualify_entries(
        {
            "video-quality": ("recipes:video_quality", "FID, FVD, temporal consistency and physics."),
            "physics-iq": ("physics_iq.recipes:build_recipe", "The Original and Verified Physics-IQ scores."),
            "video-prediction": ("recipes:build_video_prediction", "Action-conditioned prediction of recorded clips."),
        }
    )


@wm.hookimpl
def wmeval_datasets() -> wm.Entries:
    """Register the video datasets."""
    return _qualify_entries(
        {
            "videos": ("dataset:Videos", "Video files, directories of frames or arrays, without labels."),
            "physics-iq": ("physics_iq.dataset:PhysicsIqDataset", "Physics-IQ or Physics-IQ Verified, as downloaded."),
            "lerobot": ("recordings:LeRobot", "A LeRobot dataset, with its cameras, actions, states and tasks."),
            "torch": ("recordings:TorchDataset", "A map-style dataset of episodes, from Python."),
        }
    )


@wm.hookimpl
def wmeval_tasks() -> wm.Entries:
    """Register the video tasks."""
    return _qualify_entries(
        {
            "video-generation": ("task:VideoGeneration", "Generated videos against a reference set."),
            "physics-iq": ("physics_iq.task:PhysicsIqTask", "5 s of generated video against two real takes."),
            "video-prediction": ("prediction.task:VideoPrediction", "Predicted clips against the recorded ones."),
        }
    )


@wm.hookimpl
def wmeval_metrics() -> wm.Entries:
    """Register the video metrics."""
    return _qualify_entries(
        {
            "fid": ("set_metrics:Fid", "Frechet distance between Inception features of frames."),
            "fvd": ("set_metrics:Fvd", "Frechet distance between I3D features of clips."),
            "fd_dinov2": ("set_metrics:FdDinoV2", "Frechet distance between DINOv2 class tokens of frames."),
            "frechet_distance": ("set_metrics:FrechetDistance", "Frechet distance over any extractor."),
            "kernel_distance": ("set_metrics:KernelDistance", "Unbiased kernel distance (KID) over any extractor."),
            "lpips_temporal": ("temporal_metrics:LpipsTemporal", "LPIPS from each frame to the next."),
            "flow_consistency": ("temporal_metrics:FlowConsistency", "Warping accuracy under optical flow."),
            "flow_magnitude": ("temporal_metrics:FlowMagnitude", "Mean optical flow length in pixels."),
            "physics_iq": ("physics_iq.metrics:PhysicsIq", "The Original and Verified Physics-IQ scores."),
            "physics_iq_frozen": ("physics_iq.metrics:PhysicsIqFrozen", "The Physics-IQ scores of a frozen frame."),
            "psnr": ("paired_metrics:Psnr", "PSNR against the real future."),
            "ssim": ("paired_metrics:Ssim", "SSIM against the real future."),
            "lpips": ("paired_metrics:Lpips", "LPIPS against the real future."),
            "lpips_alex": ("conventions:LpipsAlex", "LPIPS on AlexNet."),
            "psnr_grey": ("conventions:PsnrGrey", "PSNR of greyscale frames."),
            "ssim_uniform": ("conventions:SsimUniform", "SSIM with scikit-image's uniform 7x7 window."),
            "ssim_grey_uniform": ("conventions:SsimGreyUniform", "SSIM of greyscale frames with that window."),
            "feature_error": ("prediction.metrics:FeatureError", "Distance to the features of each real frame."),
            "delta_psnr": ("prediction.metrics:DeltaPsnr", "PSNR gained from the true actions over other ones."),
            "diversity": ("prediction.metrics:Diversity", "Pixel difference between the futures of one context."),
        }
    )


@wm.hookimpl
def wmeval_extractors() -> wm.Entries:
    """Register the feature networks and optical flow estimators."""
    return _qualify_entries(
        {
            "inception": ("networks.inception:Inception", "The Inception-v3 of FID."),
            "inception-imagenet": ("networks.inception:ImageNetInception", "torchvision's Inception-v3."),
            "i3d": ("networks.i3d:I3d", "The I3D of FVD: features of each clip."),
            "dis": ("networks.flow:Dis", "Optical flow by OpenCV's DIS, without weights."),
            "raft": ("networks.flow:Raft", "Optical flow by torchvision's RAFT."),
        }
    )
