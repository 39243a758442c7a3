"""Finding, decoding and aligning images and videos."""

lazy from wmeval_sdk.media.alignment import (
    ResampledVideo,
    expand_merged_gifs,
    expand_still_gif,
    has_frame_rate,
    is_macroblock_rounding,
    resample_video,
    to_constant_rate,
)
lazy from wmeval_sdk.media.containers import VideoFile
lazy from wmeval_sdk.media.find import VideoListing, find_videos, list_videos, open_video
lazy from wmeval_sdk.media.image_sets import is_image_set, list_flat_images
lazy from wmeval_sdk.media.images import Frame, get_natural_sort_key, read_image, read_mask, visible_files
lazy from wmeval_sdk.media.layout import ArrayLayout, Axes, ValueRange
lazy from wmeval_sdk.media.prefetching import prefetch, read_ahead
lazy from wmeval_sdk.media.recordings import Recording, find_recordings, group_recordings, read_dataset_recordings
lazy from wmeval_sdk.media.saved import SavedVideos
lazy from wmeval_sdk.media.videos import ArrayVideo, ImageSequence, Video

__all__ = [
    "ArrayLayout",
    "ArrayVideo",
    "Axes",
    "Frame",
    "ImageSequence",
    "Recording",
    "ResampledVideo",
    "SavedVideos",
    "ValueRange",
    "Video",
    "VideoFile",
    "VideoListing",
    "expand_merged_gifs",
    "expand_still_gif",
    "find_recordings",
    "find_videos",
    "get_natural_sort_key",
    "group_recordings",
    "has_frame_rate",
    "is_image_set",
    "is_macroblock_rounding",
    "list_flat_images",
    "list_videos",
    "open_video",
    "prefetch",
    "read_ahead",
    "read_dataset_recordings",
    "read_image",
    "read_mask",
    "resample_video",
    "to_constant_rate",
    "visible_files",
]
