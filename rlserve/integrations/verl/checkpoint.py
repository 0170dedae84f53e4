"""The checkpoint-engine back end, which verl requires when rollout has GPUs of its own.

The service carries the weights to its replicas itself, so the trainer only publishes, and there is no group to build.
"""

from typing import Any

from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry

from rlserve.errors import ConfigError
from rlserve.integrations.verl.plugin import NAME, check_version


@CheckpointEngineRegistry.register(NAME)
class PublishingEngine(CheckpointEngine):
    def __init__(self, bucket_size: int, is_master: bool = False) -> None:
        check_version()
        self.is_master = is_master

    def prepare(self) -> dict[str, Any]:
        return {}

    @classmethod
    def build_topology(cls, *_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, {}

    def init_process_group(self) -> None:
        """There is no group to set up or tear down."""

    finalize = init_process_group

    async def send_weights(self, weights: Any, global_steps: int | None = None) -> None:
        from rlserve.integrations.verl import sync  # every verl job loads this module, and few need the client

        await sync.publish(weights, self.is_master, *await sync.ask_server("pending_sync"))

    def receive_weights(self, global_steps: int | None = None) -> Any:
        raise ConfigError(f"the {NAME} checkpoint engine feeds only actor_rollout_ref.rollout.name={NAME}")
