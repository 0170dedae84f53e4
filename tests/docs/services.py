"""Where a page's `rlserve.launch` and `rlserve serve` get their service from."""

import contextlib
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import pytest

import rlserve
from rlserve.cli import main
from rlserve.client import connecting
from rlserve.config import ServeConfig, parse
from rlserve.protocol.replies import PROTOCOL, ServiceInfo
from rlserve.serving.launch import cluster
from rlserve.training import launch as training
from tests.local import Local
from tests.service import eventually, free_port
from tests.serving.in_process import in_process


def settings_of(model=None, *, config=None, **settings):
    """The settings that `rlserve.launch` makes of its arguments."""
    given = settings | ({"model": str(model)} if model else {})
    return parse(ServeConfig, (connecting.read_settings(config, overridden=given) if config else {}) | given)


def serve_settings(words):
    """The settings that `rlserve serve` makes of its command line."""
    found = []

    def launch(**settings):
        found.append(settings_of(**settings))
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rlserve, "launch", launch, raising=False)
        assert main(words) == 130
    return found[0]


class Real(contextlib.ExitStack):
    """Each service starts its own Ray, as it does for a user. Only its port differs, since 8000 may be taken."""

    def __init__(self):
        super().__init__()
        self.urls = []  # of the services that are running, oldest first

    def launch(self, *model, **settings):
        return self._running(connecting.launch(*model, **settings | {"port": 0}))

    def _running(self, client):
        stop = client._stop or (lambda: None)
        client._stop = lambda: (self.urls.remove(client.url), stop())
        self.urls.append(client.url)
        self.callback(client.close)
        return client

    def serve(self, words):
        port = free_port()
        with (log := Path("serve.log").absolute()).open("w") as output:
            command = [sys.executable, "-m", "rlserve", *words, "--port", str(port)]
            server = subprocess.Popen(command, stdout=output, stderr=output)

        @self.callback
        def stop():
            server.terminate()
            assert server.wait(60) == 0, log.read_text()

        eventually(lambda: "is serving" in log.read_text() or server.poll() is not None, 400)
        assert server.poll() is None, log.read_text()
        self.urls.append(f"http://127.0.0.1:{port}")


class StandIn(Real):
    """Starts no cluster. It validates a page's settings, and gives a service that is quicker to have."""

    def __enter__(self):
        def refuse(*_, **__):
            pytest.fail("this block starts a Ray cluster of its own: mark it with `needs`")

        self._patch = self.enter_context(pytest.MonkeyPatch.context())
        self._patch.setattr(cluster, "private", refuse)
        self._patch.setattr(training, "_run_on_cluster", refuse)
        return self

    def launch(self, *model, **settings):
        return self._start(settings_of(*model, **settings))

    def serve(self, words):
        self._start(serve_settings(words))

    def _start(self, config):
        placement = {"model", "host", "port", "address", "replicas", "max_replicas", "upscale_delay", "downscale_delay"}
        placement |= {"name", "route_prefix", "gpus_per_replica", "dashboard", "state_dir", "lora_dirs"}
        settings = {name: getattr(config, name) for name in config.model_fields_set - placement}
        return self._running(self._client(config, settings))


class InProcess(StandIn):
    """The real client, routes, publisher and engine in this process, without Ray."""

    def _client(self, config, settings):
        assert not config.rewards, "served rewards need Ray: mark the page with <!-- test: ray -->"
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        engine = self.enter_context(Local(config.model, **settings)).engine
        service = self.enter_context(in_process(folder, self._patch, engine, model=config.model, **settings))
        info = {name: value for name, value in service.info().items() if name in ServiceInfo.__annotations__}
        info |= {"protocol": PROTOCOL, "model": config.model, "profile": asdict(engine.profile)}
        info["url"] = self.enter_context(service.listening(info))
        return rlserve.connect(info["url"], api_key=config.api_key and config.api_key.get_secret_value())


class OnSharedRay(StandIn):
    """The tests' running service, or a further application on their cluster where that one can't stand in."""

    def __init__(self, service):
        super().__init__()
        self._service = service

    def _client(self, config, settings):
        if config.model != self._service.model or settings.keys() & {"rewards", "defaults", "api_key", "lora_path"}:
            name = f"docs{free_port()}"
            return connecting.launch(config.model, **settings | {"port": 0, "name": name, "route_prefix": f"/{name}"})
        self.callback(self._remove_all_but, self._names())
        return rlserve.connect(self._service.url)

    def _names(self):
        return {each["name"] for each in self._service.status()["adapters"]}

    def _remove_all_but(self, names):
        for name in self._names() - names:
            self._service.remove(name)
