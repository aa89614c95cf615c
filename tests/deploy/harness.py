"""A real federation on this machine, each site in a network namespace if that is allowed."""

import os
import secrets
import shutil
import subprocess
from contextlib import contextmanager

from fedthorn.launch.processes import free_port
from fedthorn.runs.folder import RunFolder
from tests.server_app.processes import BIN, FEDTHORN


class Loopback:
    server_address = "127.0.0.1"

    def prefix(self, host):
        return []


class Namespaces:
    """The server's namespace holds a bridge. Nothing is linked to the machine's own network."""

    server_address = "10.77.0.1"

    def __init__(self):
        self.stem, self.made = f"ft{secrets.token_hex(3)}", {}

    def prefix(self, host):
        if host not in self.made:
            self._make(host)
        return ["ip", "netns", "exec", self.made[host]]

    def _make(self, host):
        number = len(self.made) + 1
        name = f"{self.stem}-{number}"
        ip(f"netns add {name}")
        self.made[host] = name
        ip(f"-n {name} link set lo up")
        if host == "server":
            ip(f"-n {name} link add eth0 type bridge")
        else:
            peer = f"peer name port{number} netns {self.made['server']}"
            ip(f"-n {name} link add eth0 type veth {peer}")
            ip(f"-n {self.made['server']} link set port{number} master eth0 up")
        ip(f"-n {name} address add 10.77.0.{number}/24 dev eth0")
        ip(f"-n {name} link set eth0 up")


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True)


@contextmanager
def network():
    hosts = Namespaces()
    try:
        try:
            hosts.prefix("server")
            usable = True
        except (OSError, subprocess.CalledProcessError):
            usable = False
        yield hosts if usable else Loopback()
    finally:
        for name in hosts.made.values():
            ip(f"netns delete {name}")


class Deployment:
    def __init__(self, start, root, hosts):
        self.start, self.root, self.hosts = start, root / "work", hosts
        self.root.mkdir()
        self.port, self.control_port = free_port(), free_port()
        self.out = RunFolder(self.root / "out")

    def on(self, host, *arguments, **variables):
        path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
        variables.setdefault("FLWR_HOME", str(self.root / f"home-{host}"))
        variables |= {"PATH": path, "PYTHONUNBUFFERED": "1"}
        return self.start([*self.hosts.prefix(host), *arguments], self.root, **variables)

    def deploy(self, *arguments):
        command = self.on("server", FEDTHORN, "deploy", *arguments)
        assert command.finish() == 0, command.output
        return command.output

    def init(self, *sites, folder="federation"):
        ports = ["--port", self.port, "--control-port", self.control_port]
        self.deploy("init", folder, *sites, "--host", self.hosts.server_address, *ports)

    def serve(self):
        return said(self.on("server", FEDTHORN, "deploy", "server", "federation"), "Ready for")

    def site(self, name, *settings):
        """A site has only its own folder, as on a machine of its own."""
        if not (self.root / name).exists():
            shutil.copytree(self.root / "federation/sites" / name, self.root / name)
        return self.on(name, FEDTHORN, "deploy", "site", name, *settings)

    def run(self, *arguments, audit=False):
        """A deployed run audits by default, which most tests need not wait for."""
        options = "--superlink", "fedthorn", "--out", "out", *["--no-audit"] * (not audit)
        return self.on("server", FEDTHORN, "run", *arguments, *options)

    def statuses(self, site):
        return [
            c["status"] for r in self.out.records() for c in r["clients"] if c["client"] == site
        ]


def said(command, text, times=1):
    command.until(lambda: command.output.count(text) >= times or command.process.poll() is not None)
    assert command.output.count(text) >= times, command.output
    return command
