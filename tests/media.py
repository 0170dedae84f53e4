"""Pictures and videos as the bytes of files."""

import base64
import io

import av
import numpy as np
from PIL import Image


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def data_url(photo):
    return f"data:image/png;base64,{base64.b64encode(saved(photo)).decode()}"


def played(data):
    with av.open(io.BytesIO(data)) as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
        return [float(file.streams[0].average_rate), np.stack(frames)]
