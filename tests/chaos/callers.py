"""Callers that ask for images, rollouts and rewards from any stack, and check each reply by its versions."""

import random

import httpx

import rlserve
from rlserve import errors
from tests.chaos.expected import OPTIONS, Expected
from tests.service import decoded, difference

PROMPTS, SEEDS = ["a fox", "a jay"], 4
STACKS = [["chaos"], ["chaos"], ["full"], ["style", "chaos"], ["full", "chaos"], []]
DEADLINE = 300


class Callers:
    def __init__(self, client, trainer, count):
        self._client = client
        self._trainer = trainer
        self._count = count
        self._rewards = [each["name"] for each in client.status()["rewards"] if each["spec"] == "color:red"]
        self._expected = Expected()

    def keep_asking(self, seed, stopped):
        choice = random.Random(seed)
        with (
            rlserve.connect(self._client.url, caller=f"http-{seed}") as over_http,
            httpx.Client(base_url=self._client.url, timeout=DEADLINE) as http,
        ):
            while not stopped():
                names = choice.choice(STACKS)
                kind = choice.choice([self.images, self.images, self._rollout, self._openai])
                through = http if kind == self._openai else choice.choice([self._client, over_http])
                try:
                    kind(through, names, choice.choice(PROMPTS), choice.randint(1, SEEDS))
                except errors.GoneError as error:
                    if "full" not in names or "durable=False" not in error.message:
                        raise
                    self._count("requests for weights that went with the publisher")

    def _variants(self, names, floors, stamps):
        """What the reply says that it was made with, once that is known to be neither stale nor another name's."""
        assert [name for name, _, _ in stamps] == names
        for floor, (name, version, _) in zip(floors, stamps, strict=True):
            assert version >= floor, f"stale: {name} v{version} after v{floor} was acknowledged"
        if len(names) > 1:
            self._count("replies from stacks")
        return tuple((stamp[0], self._trainer.variant_of(*stamp)) for stamp in stamps)

    def _floors(self, names):
        return [self._trainer.acknowledged[name] for name in names]

    def _check_image(self, stack, prompt, seed, image):
        assert difference(image, self._expected.image(stack, prompt, seed)) <= 1, f"wrong image for {stack}"
        self._count("images")

    def images(self, client, names, prompt, n):
        floors = self._floors(names)
        images = client.generate(prompt, n=n, seed=0, lora=names, timeout=DEADLINE, **OPTIONS)
        assert len(images) == n, "lost"
        for seed, image in enumerate(images):
            stamps = [(each["name"], each["version"], each["digest"]) for each in image.info["adapters"]]
            self._check_image(self._variants(names, floors, stamps), prompt, seed, image)

    def _rollout(self, client, names, prompt, n):
        floors = self._floors(names)
        options = {"lora": names, "rewards": self._rewards, "timeout": DEADLINE, **OPTIONS}
        batch = client.rollout(prompt, n=n, same_noise=True, **options)
        stack = self._variants(names, floors, [each[:3] for each in batch.adapters])
        gap = self._expected.log_probs(stack, batch) - batch.log_probs[:, 0]
        assert gap.abs().max() <= 1e-5, f"wrong log-probs for {stack}"
        red, green, blue = (batch.images.float().mean(dim=(2, 3)) / 255).unbind(1)
        for name in self._rewards:
            assert (batch.rewards[name] - (red - (green + blue) / 2)).abs().max() <= 1e-5, "another image's reward"
            self._count("rewards", n)
        self._count("rollouts")

    def _openai(self, http, names, prompt, n):
        floors = self._floors(names)
        body = {"prompt": prompt, "n": n, "seed": 0, "lora": names, "num_inference_steps": OPTIONS["steps"]}
        body["max_sequence_length"] = OPTIONS["max_sequence_length"]
        for attempt in range(3):  # as OpenAI's client does; Serve's proxy answers 500 for an ingress that dies
            reply = http.post("/v1/images/generations", json=body)
            if reply.status_code < 500 or attempt == 2:
                break
            self._count("plain HTTP retries")
        if reply.status_code == 410:
            raise errors.RLServeError.from_json(reply.json())
        reply = reply.raise_for_status().json()
        stamps = [(each["name"], each["version"], each["digest"]) for each in reply["adapters"]]
        for seed, item in zip(range(n), reply["data"], strict=True):
            self._check_image(self._variants(names, floors, stamps), prompt, seed, decoded(item))
