"""A Ray cluster of two nodes, each in a network namespace of its own. A link joins them, and none leads outside."""

import contextlib
import os
import subprocess
import sys
import tempfile

import psutil

from rlserve.serving.launch import janitor

HEAD, WORKER = "10.213.0.1", "10.213.0.2"
ADDRESS = f"{HEAD}:6379"
# A host must not see the other's processes, since `ray.init` looks among them for its own node.
_UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
_FIRST_PROCESS = "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True); signal.pause()"


def can_make_namespaces():
    with contextlib.suppress(FileNotFoundError):
        command = [*_UNSHARE, "ip", "link", "add", "name", "one", "type", "veth"]
        return subprocess.run(command, capture_output=True).returncode == 0
    return False


class Host:
    """It has a network, mounts and process ids of its own. All its processes end with the first one."""

    def __init__(self, address, environment):
        self.address, self._environment, self._ray = address, environment, None
        self._unshare = subprocess.Popen([*_UNSHARE, sys.executable, "-c", _FIRST_PROCESS], stdout=subprocess.PIPE)
        self._unshare.stdout.readline()
        [self.first] = psutil.Process(self._unshare.pid).children()

    def start(self, *command, **options):
        enter = ["nsenter", "--target", str(self.first.pid), "--net", "--mount", "--pid", f"--wd={os.getcwd()}"]
        return subprocess.Popen([*enter, *map(str, command)], env=self._environment, text=True, **options)

    def run(self, *command):
        assert self.start(*command).wait(120) == 0, command

    def start_ray(self, *options):
        sizes = ["--num-cpus=1", f"--object-store-memory={200 << 20}"]
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", f"--node-ip-address={self.address}"]
        self._ray = self.start(*command, *sizes, *options, stdout=subprocess.PIPE)
        assert any("Ray runtime started" in line for line in self._ray.stdout)

    def processes(self):
        """All that run in this host's namespace, which only this test has entered."""
        own, found = os.readlink(f"/proc/{self.first.pid}/ns/pid"), set()
        assert own != os.readlink("/proc/self/ns/pid")
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if process != self.first and os.readlink(f"/proc/{process.pid}/ns/pid") == own:
                    found.add(process)
        return found

    def plug_in(self):
        self.run("ip", "link", "set", "cable", "up")
        self.run("ip", "route", "replace", "default", "dev", "cable")  # Ray finds a host's address by this route

    def lose_power(self):
        """The link goes first, so that the other host doesn't even hear its connections close."""
        self.run("ip", "link", "set", "cable", "down")
        janitor.end(self.processes())

    def close(self):
        self._unshare.kill()
        self._unshare.communicate()


@contextlib.contextmanager
def two_hosts():
    """Gives the head and the worker, with Ray running on both. Each has one CPU."""
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-"))  # short, since it will hold sockets
        with open(f"{home}/ray_bootstrap_config.yaml", "w") as file:
            file.write("{}")  # or Ray would ask the clouds' metadata servers where it is
        for_loopback = ("GLOO_SOCKET_IFNAME", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
        environment = {name: value for name, value in os.environ.items() if name not in for_loopback} | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "TMPDIR": home,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(16).hex(),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled:",
            "RAY_worker_niceness": "0",
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
        }
        head, worker = (stack.enter_context(contextlib.closing(Host(each, environment))) for each in (HEAD, WORKER))
        ends = [("name", "cable", "netns", str(host.first.pid)) for host in (head, worker)]
        subprocess.run(["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]], check=True)
        for host in (head, worker):
            host.run("ip", "address", "add", f"{host.address}/24", "dev", "cable")
            host.run("ip", "link", "set", "lo", "up")
            host.plug_in()
        head.start_ray("--head", "--port=6379", "--include-dashboard=false")
        worker.start_ray(f"--address={ADDRESS}")
        yield head, worker
