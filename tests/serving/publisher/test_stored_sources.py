"""A version in the state folder is a source like any other."""

from tests.lora.reading import UNFROZEN, trained


def test_stored_versions_publish_to_their_own_digests(served, tuned):
    client = served.connect()
    for name, source, full in ("full", tuned[0].model, True), ("lora", trained(unfrozen=UNFROZEN, bias="all"), False):
        first = client.publish(name, source, full=full)
        folder = served.config.state_dir / "adapters" / name / "v1"
        assert client.publish("copy", folder, full=full).digest == first.digest
