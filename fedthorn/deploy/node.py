"""One site: Flower's SuperNode, started again whenever the server has been away."""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import tomli_w

from fedthorn import __version__
from fedthorn.attacks import make_attack
from fedthorn.attacks.triggers import make_trigger
from fedthorn.config.plugins import look_in
from fedthorn.config.schema import Mark
from fedthorn.config.settings import read_arguments, read_toml
from fedthorn.config.site import DeployedSite, Site
from fedthorn.config.specs import Spec, is_plugin, load_plugin
from fedthorn.data.targets.catalog import target_of
from fedthorn.deploy import request_log, runtime
from fedthorn.deploy.admission import UnreachableError, ask_admission, check_reachable
from fedthorn.deploy.federation import Federation
from fedthorn.errors import InputError, RunError, printable
from fedthorn.launch.processes import free_port, program, scratch_folder, supervised
from fedthorn.runs.files import exclusively
from fedthorn.runs.formats import check_format
from fedthorn.tasks.site_data import site_alone, site_labels, site_notes

RETRY_SECONDS = 3
# A server that has just restarted behind its proxy needs a moment to register the keys again.
REFUSALS_AFTER_A_SESSION = 3
_PATHS = DeployedSite.keys_marked(Mark.PATH)


def read_site(folder: Path, typed: Mapping[str, object]) -> tuple[str, DeployedSite]:
    """The server's address and the site's settings. Paths in site.toml start from its folder."""
    if not (folder / "site.toml").is_file():
        raise InputError(f"{folder} is not a site's folder: it has no site.toml.")
    saved = read_toml(folder / "site.toml")
    check_format(folder / "site.toml", "site", saved.pop("format", 1))
    settings: dict[str, object] = {"log-dir": str(folder.resolve())}
    for origin, given in ((folder, saved), (Path(), typed)):
        paths = {k: origin / Path(str(given[k])).expanduser() for k in _PATHS if k in given}
        settings |= {**given, **{key: str(path.resolve()) for key, path in paths.items()}}
    settings.pop("name", None)
    if "server" not in settings:
        raise InputError(f'{folder / "site.toml"} must name the server: server = "HOST:PORT".')
    return str(settings.pop("server")), DeployedSite.checked(settings)


def ping_server(folder: Path) -> str:
    """The address at which the server answered, from a site's folder or the federation's."""
    if (folder / "site.toml").is_file():
        address = read_site(folder, {})[0]
    else:
        federation = Federation.open(folder)
        folder, address = federation.server, f"127.0.0.1:{federation.registry().port}"
    check_reachable(folder, address)
    return address


def run_site_folder(folder: Path, arguments: Sequence[str], say: Callable[[str], None]) -> NoReturn:
    from_file, typed = read_arguments(arguments)
    if from_file:
        raise InputError(f"Put the site's settings in {folder / 'site.toml'}, or write key=value.")
    run_site(folder, *read_site(folder, typed), say)


def run_site(
    folder: Path, server: str, site: DeployedSite, say: Callable[[str], object]
) -> NoReturn:
    _check(site, say)
    folder, told, chances = folder.resolve(), "", 0
    with _logging(site, say):
        while True:
            try:
                ask_admission(folder, server, Path(site.log_dir))
            except UnreachableError as error:
                if str(error) != told:
                    say(f"{error} Waiting for it.")
                told = str(error)
            except RunError:
                if not chances:
                    raise
                chances -= 1
            else:
                say(f"Admitted by {server}.")
                told, chances = "", REFUSALS_AFTER_A_SESSION
                _run_supernode(folder, server, site)
            time.sleep(RETRY_SECONDS)


@contextmanager
def _logging(site: DeployedSite, say: Callable[[str], object]) -> Iterator[None]:
    """The lock lies beside the log, so that the site's own folder need not be writable."""
    folder = Path(site.log_dir)
    with ExitStack() as stack:
        try:
            stack.enter_context(exclusively(folder))
            started = {"fedthorn": __version__, "settings": site.to_dict()}
            request_log.RequestLog(folder).note("started", started)
        except InputError as error:
            raise InputError(f"{error} A site needs a log-dir of its own to write to.") from None
        say(f"What this site is asked, and what it sends, goes into {folder / request_log.FILE}.")
        yield


def _check(site: DeployedSite, say: Callable[[str], object]) -> None:
    """Find a mistake now, in front of the site's operator, and not in the first round."""
    look_in(site.plugin_dir)
    for name in (Spec.parse(plugin).name for plugin in site.plugins):
        if not is_plugin(name):
            raise InputError(f"Write '{printable(name)}' in plugins as module:Name.")
        load_plugin("plugin", name)
    if site.server_app:
        say("This site runs whatever code the server sends, since it has server-app=true.")
    make_attack(site.attack)
    if site.trigger != "auto":
        make_trigger(site.trigger)
    if site.attack != "none":
        say(f"This site attacks, with {site.attack}.")
    if site.device.startswith("cuda"):
        from fedthorn.models.devices import choose_device

        choose_device(site.device)
    if site.data:
        own = site_alone(site)
        say(f"This site's data has {target_of(own).shown(site_labels(own))}.")
        for note in site_notes(own):
            say(note)


def _run_supernode(folder: Path, server: str, site: DeployedSite) -> None:
    scratch, port = scratch_folder(), free_port()
    (own := scratch / "site.json").write_text(site.model_dump_json(by_alias=True), encoding="utf-8")
    settings = site.model_dump(include={*Site.model_fields}, by_alias=True, exclude_unset=True)
    (scratch / "node.toml").write_text(tomli_w.dumps(settings), encoding="utf-8")
    (secret := scratch / "executor.secret").write_text(secrets.token_hex(32))
    command = [program("flower-supernode"), f"--superlink={server}"]
    command += [f"--root-certificates={folder / 'ca.crt'}", "--host=127.0.0.1", f"--port={port}"]
    command += [f"--auth-supernode-private-key={folder / 'site.key'}"]
    command += ["--isolation=process", f"--superexec-auth-secret-file={secret}"]
    try:
        with supervised([*command, f"--node-config={scratch / 'node.toml'}"], scratch) as node:
            if not node.await_port(port):
                return
            with supervised(
                runtime.command("executor", "site", f"127.0.0.1:{port}", secret, own)
            ) as executor:
                while not (node.ended or executor.ended):
                    time.sleep(0.2)
    except KeyboardInterrupt:
        with suppress(RunError):  # sign out, so that the server stops waiting for us
            ask_admission(folder, server, Path(site.log_dir))
        raise
