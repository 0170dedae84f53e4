"""What is wrong with the service, in the sentences that the page and `rlserve status` both show."""

import asyncio
import math
import re
from collections.abc import Iterator, Sequence

from rlserve.config import ServeConfig
from rlserve.protocol.replies import Incident, ReplicaHealth, ReplicaStatus, RewardReplicaStatus, Status
from rlserve.serving import ray_internals, rpc
from rlserve.waiting import spawn

RECENT = 300.0  # seconds for which a failure, a refusal or a loss is mentioned
_MODES = {
    "asleep": "The service is asleep. It takes publishes, and refuses to sample until it is woken.",
    "draining": "The service is finishing its queued work before it sleeps, and refuses new requests.",
}


class StartErrors:
    """Why replicas fail to start. Only Serve knows, since a replica may crash before it can report anything."""

    def __init__(self, application: str) -> None:
        self._application = application
        self._messages: dict[str, str] = {}
        self._asking: asyncio.Task[None] | None = None

    def add_to(self, status: Status) -> None:
        """Uses Serve's last answer and asks again in the background, so that no status waits for Serve."""
        if self._asking is None or self._asking.done():
            self._asking = spawn(self._ask())
        status["start_error"] = start_error(self._messages.get(rpc.WORKER, ""))
        for reward in status["rewards"]:
            reward["start_error"] = start_error(self._messages.get(rpc.reward_deployment(reward["name"]), ""))

    async def _ask(self) -> None:
        self._messages = await asyncio.to_thread(ray_internals.deployment_messages, self._application)
        await asyncio.sleep(1)


def start_error(message: str) -> str | None:
    """The cause in Serve's message about a deployment, if that is about replicas that don't start."""
    if "to be scheduled" in message:
        return " ".join(message.split())[:500]
    return last_error(message.partition("Error:\n")[2]) if "failed to start" in message else None


def last_error(traceback: str) -> str:
    found = re.findall(r"^(?:\w+\.)*(\w*(?:Error|Exception)): (.+)$", traceback, re.MULTILINE)
    return ": ".join(found[-1]).removeprefix("ConfigError: ") if found else traceback.strip()[-500:]


def long_calls(config: ServeConfig) -> dict[str, float]:
    """By reward, the seconds after which a call that is still running may have hung."""
    return {name: min(reward.timeout / 4, 30) for name, reward in config.rewards.items()}


def notices(status: Status, config: ServeConfig, now: float) -> list[str]:
    found = [_MODES[status["mode"]]] if status["mode"] in _MODES else []
    if status["model_error"] and not status.get("start_error"):
        found.append(f"A replica was refused: {status['model_error']}")
    found += _about_replicas(status, status["replicas"], "worker replica", now)
    for reward in status["rewards"]:
        name = reward["name"]
        found += _about_replicas(reward, reward["replicas"], f"replica of the reward {name}", now)
        seconds = max((each.get("call_seconds", 0) for each in reward["replicas"]), default=0)
        if seconds > long_calls(config).get(name, math.inf):
            limit = config.rewards[name].timeout
            found.append(f"The reward {name} has been in one call for {seconds:.0f} s; its timeout is {limit:g} s.")
        if errors := [error for each in reward["replicas"] if (error := each.get("error") or each.get("last_error"))]:
            found.append(f"The reward {name} is failing: {errors[0][:1000]}")
    for outcome, incident in status.get("last_incidents", {}).items():
        if now - incident["at"] < RECENT:
            found.append(f"A request {'was ' * (outcome == 'refused')}{outcome} {_told(incident, now)}")
    return found


def _about_replicas(
    health: ReplicaHealth, replicas: Sequence[ReplicaStatus | RewardReplicaStatus], replica: str, now: float
) -> Iterator[str]:
    missing = sum(each["state"] in ("ready", "asleep") for each in replicas) < health["min_replicas"]
    if (loss := health.get("last_loss")) and (missing or now - loss["at"] < RECENT):
        count = health.get("replicas_lost", 1)
        yield f"A {replica} was lost {_told(loss, now)}" + f" ({count} lost in all)" * (count > 1)
    if error := health.get("start_error"):
        yield f"A new {replica} can't start: {error}"
    if silent := [seconds for each in replicas if (seconds := each.get("silent_seconds"))]:
        yield f"A {replica} hasn't answered for {max(silent):.0f} s."


def _told(incident: Incident, now: float) -> str:
    """The time is in full minutes, since a screen reader reads a notice out whenever it changes."""
    minutes = int(now - incident["at"]) // 60
    when = f"{minutes} min ago" if minutes > 0 else "in the last minute"
    return f"{when}: {incident['reason'][:1000]}"
