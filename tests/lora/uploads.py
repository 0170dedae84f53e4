import functools
import io

from rlserve.lora import formats


@functools.wraps(formats.read_upload)
def read_upload(weights, config, **options):
    """It also takes the weights as bytes."""
    return formats.read_upload(io.BytesIO(weights) if isinstance(weights, bytes) else weights, config, **options)
