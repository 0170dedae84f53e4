"""The job's server as a plain object, before a service whose rewards give the mean of an image and of its input."""

import torch

from rlserve.integrations.verl.server import Server
from tests.verl.jobs import job


def serve_reward(monkeypatch, **options):
    """Gives the list that the service's calls are added to."""
    calls = []

    class Client:
        group_rewards = ("wins",)

        async def reward_outputs_async(self, name, images, prompts, metadata, input_images, timeout):
            calls.append((name, images := torch.stack(images), prompts, metadata))
            inputs = {f"{name}/input": torch.tensor([input_images[0][0].array.mean()])} if input_images else {}
            return {name: images.float().flatten(1).mean(dim=1)} | inputs

    monkeypatch.setattr(Server, "_client", Client())
    server = Server(job(**options))
    monkeypatch.setattr(
        "rlserve.integrations.verl.reward.ask_server", lambda method, *args: getattr(server, method)(*args)
    )
    return calls
