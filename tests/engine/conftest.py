import pytest


@pytest.fixture
def recorder(monkeypatch):
    """Engines on a CPU use it, and those on a GPU their own."""
    from rlserve.engine import compiled
    from tests.engine.tape import CPU, TapeRecorder

    tape, usual = TapeRecorder(), compiled._recorder
    monkeypatch.setattr(compiled, "_recorder", lambda config, device: usual(config, device) if device != CPU else tape)
    return tape


@pytest.fixture
def local(sd3):
    from tests.local import Local

    with Local(sd3, max_batch_size=4) as local:
        yield local
