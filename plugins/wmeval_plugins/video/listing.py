"""Joint listing of both sides, in which the names on each side resolve ambiguities on the other."""

import contextlib
import functools

import attrs

import wmeval_sdk as wm
from wmeval_plugins.video.dataset import CameraEpisode, VideoEpisode, Videos, get_directory_tags
from wmeval_plugins.video.recordings import RecordingEpisode
from wmeval_plugins.video.sources import GeneratedVideos
from wmeval_sdk.media import Video, VideoListing


@attrs.frozen(eq=False)
class VideoSets:
    """The real and the generated videos of a run, and the tags of the real episodes."""

    real: VideoListing
    generated: VideoListing
    tags: dict[str, dict[str, str]] = attrs.field(factory=dict)
    is_image_set: bool = False

    @functools.cached_property
    def _cameras_by_episode(self) -> dict[str | None, dict[str, Video]]:
        cameras: dict[str | None, dict[str, Video]] = {}
        for name, video in self.real.videos.items():
            cameras.setdefault(video.episode_id, {})[name] = video
        return cameras

    def build_episode(self, name: str) -> VideoEpisode:
        """Return the episode of the video `name`, with the tags of the real one or those that the name implies."""
        video = self.real.videos.get(name)
        if video is None or video.episode_id is None:
            return VideoEpisode(name, video, tags=self.tags.get(name, get_directory_tags(name)))
        tags = {key: value for key, value in video.tags.items() if key != "camera"} | self.tags.get(name, {})
        return CameraEpisode(video.episode_id, video, self._cameras_by_episode[video.episode_id], tags=tags)


def _list_episodes(dataset: wm.Dataset, model: wm.ModelAdapter) -> VideoSets:
    videos: dict[str, Video] = {}
    tags: dict[str, dict[str, str]] = {}
    for episode in dataset.episodes():
        if isinstance(episode, RecordingEpisode):
            episode_videos = episode.recording.videos
        elif isinstance(video := getattr(episode, "video", None), Video):
            episode_videos = {episode.id: video}
        else:
            raise wm.UserError(f"The episodes of {dataset.name} have no `video`. Use the dataset `videos`.")
        videos |= episode_videos
        tags |= {name: dict(episode.tags) for name in episode_videos}
    generated = model.list_videos(videos) if isinstance(model, GeneratedVideos) else VideoListing({})
    return VideoSets(VideoListing(videos), generated, tags)


def list_video_sets(dataset: wm.Dataset, model: wm.ModelAdapter) -> VideoSets:
    """List the real videos and any saved generated ones.

    Raises:
        UserError: With the problems of both sides.
    """
    if type(dataset).episodes is not Videos.episodes or not isinstance(dataset, Videos):
        return _list_episodes(dataset, model)
    is_image_set = dataset.is_image_set()
    real, generated = VideoListing({}), VideoListing({})
    if not isinstance(model, GeneratedVideos):
        return VideoSets(dataset.list_videos(is_image_set=is_image_set), generated, is_image_set=is_image_set)
    with contextlib.suppress(wm.UserError):  # listed again below, with the generated names
        real = dataset.list_videos(is_image_set=is_image_set)
    is_generated_set = dataset.image_set
    if is_generated_set is None:
        is_generated_set = model.is_image_set(real.videos, is_real_image_set=is_image_set)
    with wm.ErrorCollector() as errors:
        with errors.catch():
            generated = model.list_videos(real.videos, is_image_set=is_generated_set)
        if not real.videos:
            real = dataset.list_videos(is_image_set=is_image_set, expected_names=generated.videos)
    return VideoSets(real, generated, is_image_set=is_image_set or is_generated_set)
