"""The server side: Flower's SuperLink on loopback, and the proxy that sites connect to."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import NoReturn

from fedthorn.deploy.federation import Federation
from fedthorn.deploy.flower_internals import control, remember_connection
from fedthorn.deploy.proxy import caddy, run_proxy
from fedthorn.errors import InputError, RunError
from fedthorn.launch.processes import Kept, kept, program
from fedthorn.runs.folder import exclusively

Say = Callable[[str], object]


def serve(federation: Federation, listen: str | None, say: Say) -> NoReturn:
    """Run until stopped, and follow the registry. Without `listen`, the proxy runs elsewhere.

    The SuperLink keeps no database. After a crash it therefore has no stale runs or sessions,
    and what must last is in the registry and the run folders.
    """
    registry, folder = federation.registry(), federation.server
    address, ca = _control_address(federation), (folder / "ca.crt").read_bytes()
    command = [program("flower-superlink"), "--host=127.0.0.1", f"--port={registry.control_port}"]
    command += ["--enable-supernode-auth", "--disable-runtime-dependency-installation"]
    command += [f"--ssl-ca-certfile={folder / 'ca.crt'}", f"--ssl-certfile={folder / 'server.crt'}"]
    command += [f"--ssl-keyfile={folder / 'server.key'}"]
    if listen is not None:
        caddy()
    with ExitStack() as stack:
        stack.enter_context(exclusively(folder))
        parts = {"SuperLink": stack.enter_context(kept(command, cwd=folder))}
        _await_port("SuperLink", parts["SuperLink"], registry.control_port)
        with control(address, ca) as client:
            client.synchronise(registry.active)
        remember_connection(registry.name, address, str(folder / "ca.crt"))
        if listen is not None:
            parts["proxy"] = stack.enter_context(run_proxy(federation, listen))
            _await_port("proxy", parts["proxy"], registry.port)
        say(
            f"Ready for {len(registry.active)} site(s) at {registry.host}:{registry.port}. "
            f"Start a run with: fedthorn run --superlink {registry.name}"
        )
        while not (ended := [name for name, part in parts.items() if part.ended]):
            time.sleep(1)
            try:
                if (latest := federation.registry()) != registry:
                    with control(address, ca) as client:
                        say(" ".join(client.synchronise(latest.active)))
                    registry = latest
            except (InputError, RunError) as error:
                say(f"The list of sites is not up to date: {error}")
    raise RunError(f"The {ended[0]} stopped. Its last words are above.")


def serve_proxy(federation: Federation, listen: str) -> NoReturn:
    with run_proxy(federation, listen) as proxy:
        proxy.process.wait()
    raise RunError("The proxy stopped. Its last words are above.")


def site_statuses(federation: Federation) -> dict[str, str]:
    with control(_control_address(federation), (federation.server / "ca.crt").read_bytes()) as link:
        statuses = link.statuses()
    registry = federation.registry()
    if statuses.keys() != registry.active.keys():
        raise RunError("The server has not yet caught up with the list of sites.")
    return {name: statuses.get(name, "revoked") for name in registry.sites}


def _control_address(federation: Federation) -> str:
    return f"127.0.0.1:{federation.registry().control_port}"


def _await_port(name: str, part: Kept, port: int) -> None:
    while not part.listens(port):
        if part.ended:
            raise RunError(f"The {name} did not start. Is port {port} in use?")
        time.sleep(0.2)
