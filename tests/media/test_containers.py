import wave

import av
import numpy as np
import pytest
from PIL import Image

import wmeval_sdk as wm
from wmeval_sdk.media import open_video, to_constant_rate


def build_frames(frame_count, size=(32, 48)):
    """Grey frames whose level encodes their index, with noise so that no packet is nearly empty."""
    noise = np.random.default_rng(0).integers(0, 3, (frame_count, *size, 1))
    return (19 + 5 * np.arange(frame_count)[:, None, None, None] + noise).repeat(3, -1).astype(np.uint8)


def decode_indices(frames):
    return [round((frame.mean() - 19.5) / 5) for frame in frames]


def write_video(
    path, frames, codec="libx264", pixel_format="yuv420p", source="rgb24", options=None, rotation=None, times=None
):
    with av.open(path, "w", options=options or {}) as container:
        stream = container.add_stream(
            codec, 10, height=frames[0].shape[0], width=frames[0].shape[1], pix_fmt=pixel_format
        )
        if rotation:
            stream.set_display_rotation(*rotation)
        for time, image in zip(times or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(image, source)
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {}),
        ("a.MKV", "libx264", {"x264-params": "open-gop=1:keyint=7:bframes=3:b-adapt=0"}),
        ("open.mp4", "libx264", {"x264-params": "open-gop=1:keyint=7:bframes=3:b-adapt=0"}),
        ("a.webm", "libvpx-vp9", {}),
        ("a.avi", "mpeg4", {}),
    ],
)
def test_frames_returns_requested_indices_after_seek(tmp_path, name, codec, options):
    settings = {"gop_size": 7, "max_b_frames": 2, "bit_rate": 10**6, "options": options}
    with av.open(tmp_path / name, "w") as container:
        stream = container.add_stream(codec, 10, height=32, width=48, **settings)
        for frame in [*(av.VideoFrame.from_ndarray(image, "rgb24") for image in build_frames(30)), None]:
            container.mux(stream.encode(frame))
    video = open_video(tmp_path / name)
    assert (len(video), video.fps, video.size) == (30, 10, (32, 48))
    assert decode_indices(video.frames()) == list(range(30))
    for first in range(29):
        assert decode_indices(video.frames([first, first, 29])) == [first, first, 29]
    assert list(video.frames([])) == []


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("tag", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)])
def test_frames_applies_colour_matrix_and_range(tmp_path, full_range, tag, red, blue):
    colour = np.array([40, 220, 90])
    y = colour @ [red, 1 - red - blue, blue]
    u, v = (colour[2] - y) / (2 - 2 * blue), (colour[0] - y) / (2 - 2 * red)
    stored = [y, 128 + u, 128 + v] if full_range else [16 + y * 219 / 255, 128 + u * 224 / 255, 128 + v * 224 / 255]
    with av.open(tmp_path / "a.mkv", "w") as container:
        tags = {"colorspace": tag, "color_range": 1 + full_range}
        stream = container.add_stream("ffv1", 10, height=16, width=16, pix_fmt="yuv420p", **tags)
        planes = np.repeat(np.round(stored).astype(np.uint8), [256, 64, 64]).reshape(24, 16)
        frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
        frame.colorspace, frame.color_range = tags.values()
        container.mux(stream.encode(frame) + stream.encode())
    (decoded,) = open_video(tmp_path / "a.mkv").frames()
    assert np.abs(decoded - colour).max() <= 3


@pytest.mark.parametrize(("degrees", "corner"), [(90, (-1, 0)), (180, (-1, -1)), (-90, (0, -1))])
def test_frames_applies_counter_clockwise_rotation(tmp_path, degrees, corner):
    frames = np.zeros((2, 32, 48, 3), np.uint8)
    frames[:, :16, :16] = 255
    video = open_video(write_video(tmp_path / "a.mp4", frames, rotation=[degrees]))
    assert video.size == ((32, 48) if degrees == 180 else (48, 32))
    assert next(video.frames())[corner].min() > 240


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_frames_applies_mirroring_after_rotation(tmp_path, degrees):
    frames = np.random.default_rng(0).integers(0, 256, (2, 6, 8, 3), np.uint8)
    video = open_video(write_video(tmp_path / "a.mov", frames, "png", "rgb24", rotation=[degrees, True]))
    np.testing.assert_array_equal(list(video.frames()), np.rot90(frames, degrees // 90, (1, 2))[:, :, ::-1])


@pytest.mark.parametrize(
    ("name", "codec", "remove_frame"),
    [
        ("a.avi", "mpeg4", lambda _: bytes.fromhex("000001b6549f")),  # a picture marked as not coded
        ("a.webm", "libvpx", lambda packet: bytes([packet[0] & ~0x10]) + packet[1:]),  # one marked as not shown
    ],
)
def test_length_excludes_frameless_packet(tmp_path, name, codec, remove_frame):
    original_path = write_video(tmp_path / f"original-{name}", build_frames(8), codec)
    with av.open(original_path) as source, av.open(tmp_path / name, "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for index, packet in zip(range(8), source.demux(), strict=False):
            copy = av.Packet(remove_frame(bytes(packet)) if index == 4 else bytes(packet))
            for field in ("pts", "dts", "time_base", "is_keyframe"):
                setattr(copy, field, getattr(packet, field))
            copy.stream = stream
            target.mux(copy)
    video = open_video(tmp_path / name)
    assert len(video) == len(list(video.frames())) == 7
    np.testing.assert_array_equal(next(video.frames([6])), list(video.frames())[6])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_variable_rate_is_reported_and_resampled_only_on_request(tmp_path, name):
    assert not open_video(write_video(tmp_path / name, build_frames(5))).variable_rate
    video = open_video(write_video(tmp_path / name, build_frames(5), times=[0, 1, 2, 6, 7]))
    assert video.variable_rate and decode_indices(video.frames()) == list(range(5))
    np.testing.assert_allclose(video.timestamps, [0, 0.1, 0.2, 0.6, 0.7])
    assert decode_indices(to_constant_rate(video).frames()) == [0, 1, 2, 2, 2, 2, 3, 4]


@pytest.mark.parametrize(("pixel_format", "channels"), [("gray", ()), ("rgba", (4,))])
def test_frames_converts_greyscale_and_alpha_to_rgb(tmp_path, pixel_format, channels):
    frames = np.random.default_rng(0).integers(0, 256, (2, 17, 19, *channels), np.uint8)
    decoded = list(open_video(write_video(tmp_path / "a.mov", frames, "png", pixel_format, pixel_format)).frames())
    np.testing.assert_array_equal(decoded, frames[..., :3] if channels else frames[..., None].repeat(3, -1))


def save_gif(path, frames):
    first, *other_images = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=other_images, duration=100)
    return path


def test_gif_preserves_frames_and_rate(tmp_path):
    video = open_video(save_gif(tmp_path / "a.gif", build_frames(5)))
    assert video.fps == 10 and not video.variable_rate
    np.testing.assert_array_equal(list(video.frames([1, 4])), build_frames(5)[[1, 4]])
    merged = open_video(
        save_gif(tmp_path / "b.gif", build_frames(3)[[0, 1, 2, 2]])
    )  # Pillow stores a repeat as a delay
    assert (merged.fps, merged.variable_rate) == (10, False)
    np.testing.assert_array_equal(list(merged.frames()), build_frames(3)[[0, 1, 2, 2]])


@pytest.mark.parametrize(
    ("delays", "repeats"),
    [
        ([30, 30, 40, 30, 30, 40], [1] * 6),  # FFmpeg at 30 fps
        ([200, 300, 700], [2, 3, 7]),
        ([125, 375, 125], [1, 3, 1]),  # Pillow truncates each to hundredths of a second
    ],
)
def test_gif_repeats_frames_with_longer_delays(tmp_path, delays, repeats):
    first, *other_images = map(Image.fromarray, frames := build_frames(len(delays)))
    first.save(tmp_path / "a.gif", save_all=True, append_images=other_images, duration=delays)
    np.testing.assert_array_equal(list(open_video(tmp_path / "a.gif").frames()), frames.repeat(repeats, 0))


@pytest.mark.parametrize("retained_fraction", [0, 0.1, 0.7, 0.99])
@pytest.mark.parametrize("name", ["a.mp4", "faststart.mp4", "a.mkv", "a.webm", "a.avi", "a.gif"])
def test_truncated_file_error_names_file(tmp_path, name, retained_fraction):
    path, frames = tmp_path / name, np.random.default_rng(0).integers(0, 256, (8, 32, 32, 3), np.uint8)
    if name == "a.gif":
        save_gif(path, frames)
    else:
        options = {"movflags": "faststart"} if name.startswith("fast") else {}
        write_video(path, frames, "libvpx" if name == "a.webm" else "mpeg4", options=options)
    assert len(open_video(path)) == 8
    path.write_bytes(path.read_bytes()[: int(retained_fraction * path.stat().st_size)])
    with pytest.raises(wm.UserError, match=f"{name} is truncated"):
        len(open_video(path))


def test_streamed_file_and_trailer_are_not_truncation(tmp_path):
    assert len(open_video(write_video(tmp_path / "a.mkv", build_frames(4), options={"live": "1"}))) == 4
    path = write_video(tmp_path / "a.mp4", build_frames(4))
    path.write_bytes(path.read_bytes() + b"written by a camera")
    assert len(open_video(path)) == 4


def test_frames_ignores_bitstream_error_outside_pixel_data(tmp_path):
    path = write_video(tmp_path / "a.mp4", build_frames(12))
    content = bytearray(path.read_bytes())
    content[content.index(b"x264 - core") - 17] = 254  # the encoder's SEI message now states more bytes than it has
    path.write_bytes(content)
    with av.open(path) as container, pytest.raises(av.FFmpegError):
        container.streams.video[0].codec_context.options = {"err_detect": "explode"}
        list(container.decode(video=0))
    assert decode_indices(open_video(path).frames()) == list(range(12))


def test_frames_rejects_corrupt_packet(tmp_path):
    path = write_video(tmp_path / "a.mp4", np.random.default_rng(0).integers(0, 256, (8, 64, 64, 3), np.uint8))
    with av.open(path) as container:
        packet = next(container.demux(video=0))
    content = bytearray(path.read_bytes())
    end = packet.pos + packet.size
    content[end - packet.size // 3 : end] = bytes(packet.size // 3)
    path.write_bytes(content)
    with pytest.raises(wm.UserError, match=r"a\.mp4 is .*damaged"):
        list(open_video(path).frames())


def test_playlist_and_audio_errors_name_file(tmp_path):
    write_video(tmp_path / "other.mp4", build_frames(2))
    (tmp_path / "playlist.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with wave.open(str(tmp_path / "sound.mp4"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    for name in ("playlist.mp4", "sound.mp4"):
        with pytest.raises(wm.UserError, match=name):
            len(open_video(tmp_path / name))


@pytest.mark.parametrize("name", ["a.mp4", "a.avi"])
def test_open_video_accepts_non_utf8_tag(tmp_path, name):
    path = write_video(tmp_path / name, build_frames(3))
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", "café".encode("latin-1")))
    assert decode_indices(open_video(path).frames()) == [0, 1, 2]


def test_open_video_does_not_parse_filename_as_url(tmp_path, monkeypatch):
    write_video(tmp_path / "a.mp4", build_frames(2)).rename(tmp_path / "step:100 %d.mp4")
    monkeypatch.chdir(tmp_path)
    assert len(open_video(type(tmp_path)("step:100 %d.mp4"))) == 2


def test_open_video_rejects_file_above_limits(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4", build_frames(4))
    for limit, value in [("MAX_FRAMES", 3), ("MAX_PIXELS", 1000)]:
        monkeypatch.setattr(f"wmeval_sdk.media.limits.{limit}", value)
        with pytest.raises(wm.UserError, match="limit"):
            len(open_video(path))
        monkeypatch.undo()
