"""Videos as MP4 files that browsers play: H.264 in 4:2:0, with the colours declared."""

from __future__ import annotations

import io
from fractions import Fraction
from typing import TYPE_CHECKING

from rlserve.errors import ConfigError, InvalidRequestError

if TYPE_CHECKING:
    from torch import Tensor

FPS = 16  # for a model whose profile has no constant named fps
MAX_FPS = 240
_X264 = {
    "crf": "18",  # nearly lossless to the eye
    # Without these a player guesses the colours from the frame's size. The pixels are sRGB, as in an image.
    "colorspace": "bt709",
    "color_primaries": "bt709",
    "color_trc": "iec61966-2-1",
    "color_range": "tv",
}


def require_encoder() -> None:
    """Call it before any sampling whose result `to_mp4` is to write."""
    try:
        import av
    except ImportError:
        raise ConfigError("writing MP4 needs the package av: install it, or the extra rlserve[video]") from None
    if "libx264" not in av.codecs_available:
        raise ConfigError("writing MP4 needs libx264, which this build of av lacks: install av's own wheel")


def to_mp4(video: Tensor, fps: float = FPS) -> bytes:
    """From uint8 [T, 3, H, W]. 4:2:0 needs even sides, so an odd one gets its last row or column twice."""
    require_encoder()
    import av
    import numpy as np
    from av.video.reformatter import Colorspace, VideoReformatter

    frames = video.cpu().numpy()
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[1] != 3 or frames.size == 0:
        raise InvalidRequestError(f"a video must be uint8 [T, 3, H, W], not {frames.dtype} {list(frames.shape)}")
    if not 1 <= fps <= MAX_FPS:
        raise InvalidRequestError(f"fps is {fps}; it must be between 1 and {MAX_FPS}", "fps")
    height, width = frames.shape[2:]
    padding = (0, height % 2), (0, width % 2), (0, 0)
    # `frame.reformat` would cache a reformatter and its threads, and a child process forked later would hang on them.
    reformatter = VideoReformatter()
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), _X264)
        stream.height = height + height % 2
        stream.width = width + width % 2
        stream.pix_fmt = "yuv420p"
        for pixels in frames:
            rows = np.ascontiguousarray(np.pad(pixels.transpose(1, 2, 0), padding, "edge"))
            frame = av.VideoFrame.from_ndarray(rows, "rgb24")
            frame = reformatter.reformat(
                frame, format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range="MPEG"
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()
