import contextlib
import resource


@contextlib.contextmanager
def full_disk(room=0):
    """The kernel lets no file of this process grow past `room` bytes. As on a full disk, renaming and deleting work."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
