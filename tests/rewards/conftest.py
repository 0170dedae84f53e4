from tests.rewards.networks import classifier, toy  # noqa: F401
