"""MP4 files, as a decoder reads them back."""

import base64
import io
import multiprocessing
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
import torch

from rlserve.errors import ConfigError, InvalidRequestError
from rlserve.videos import require_encoder, to_mp4

COLOURS = [(255, 0, 0), (0, 200, 0), (30, 60, 220), (0, 0, 0), (255, 255, 255)]


def plain(height, width):
    return torch.tensor(COLOURS, dtype=torch.uint8)[:, :, None, None].expand(-1, -1, height, width)


@pytest.mark.parametrize(("height", "width", "fps"), [(32, 48, 16), (15, 17, 29.97)])
def test_a_video_keeps_its_frames_pace_and_colours(height, width, fps):
    with av.open(io.BytesIO(to_mp4(plain(height, width), fps))) as file:
        [stream] = file.streams
        frames = list(file.decode(stream))
        assert (stream.codec_context.name, stream.pix_fmt, stream.profile) == ("h264", "yuv420p", "High")
        assert (stream.colorspace, stream.color_primaries, stream.color_range) == (1, 1, 1)  # BT.709, 16 to 235
    assert [frame.time for frame in frames] == pytest.approx([i / fps for i in range(len(COLOURS))])
    for frame, (red, green, blue) in zip(frames, COLOURS, strict=True):
        assert (frame.height, frame.width) == (height + height % 2, width + width % 2)
        luma = 0.2126 * red + 0.7152 * green + 0.0722 * blue  # BT.709's formulas, which a player inverts
        expected = [16 + 219 * luma / 255, 128 + 224 * (blue - luma) / 473.2, 128 + 224 * (red - luma) / 401.6]
        assert np.abs(np.array([bytes(plane)[0] for plane in frame.planes]) - expected).max() <= 2


def test_a_process_can_fork_after_another_thread_has_written_a_video():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(to_mp4, plain(64, 64)).result()
        child = multiprocessing.get_context("fork").Process(target=int, daemon=True)
        child.start()
        child.join(30)
        child.kill()
        assert child.exitcode == 0


_FIRST_PIXEL = """async (url) => {
    const video = Object.assign(document.createElement("video"), {src: url, muted: true});
    // `play` may resolve before there is a frame to draw. The last frame stays.
    const ended = new Promise((resolve) => video.addEventListener("ended", resolve));
    await video.play();
    await ended;
    const canvas = document.createElement("canvas").getContext("2d");
    canvas.drawImage(video, 0, 0);
    return [...canvas.getImageData(0, 0, 1, 1).data.slice(0, 3)];
}"""


@pytest.mark.slow
def test_a_browser_plays_it_in_its_colours():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-gpu", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=chromium, args=offline).new_page()
        for frame, colour in zip(plain(64, 64)[:3], COLOURS, strict=False):
            url = f"data:video/mp4;base64,{base64.b64encode(to_mp4(frame.expand(16, -1, -1, -1))).decode()}"
            # Without a GPU, Chromium itself is up to 9 off in a strong blue. A wrong matrix puts green 30 off.
            assert page.evaluate(_FIRST_PIXEL, url) == pytest.approx(colour, abs=10)


@pytest.mark.parametrize(("video", "fps"), [(plain(2, 2).float(), 8), (plain(2, 2)[0], 8), (plain(2, 2), 0)])
def test_what_is_no_video_is_refused(video, fps):
    with pytest.raises(InvalidRequestError, match=r"uint8 \[T, 3, H, W\]|fps is 0"):
        to_mp4(video, fps)


def test_a_missing_encoder_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ConfigError, match=r"rlserve\[video\]"):
        require_encoder()
