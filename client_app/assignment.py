"""From the server's instructions and the node's own settings to the data that it trains on."""

from dataclasses import dataclass, replace

from flwr.app import Context, Message

from fedthorn.client_app.instructions import Instructions
from fedthorn.config import plugins
from fedthorn.config.schema import Config
from fedthorn.config.site import Site
from fedthorn.data.partitions import ODD_SITE
from fedthorn.data.targets.classes import numbered, wanted_classes
from fedthorn.errors import UnusableDataError
from fedthorn.launch.flower_internals import in_simulation_worker
from fedthorn.strategies.stages.forget import Forget
from fedthorn.tasks.catalog import AT_SITES, default_data_dir
from fedthorn.tasks.federated_data import Data, prepare
from fedthorn.tasks.site_data import prepare_site

_PARTITION_KEYS = ("partition-id", "num-partitions")


@dataclass(frozen=True)
class Assignment:
    """`data.config` is what this client does. On a deployed site it differs from `run_config`."""

    data: Data
    client: int
    round: int
    run_config: Config
    forget: Forget | None


class LocalContext(Context):
    """Made only by the local engine. Flower builds a plain Context from whatever it is sent."""


def is_simulated(context: Context) -> bool:
    """Judged by what started this process, never by a message or by the node's settings.

    A simulated client imports the plugins and reads the paths that the server names.
    """
    return isinstance(context, LocalContext) or in_simulation_worker()


def site_of(context: Context) -> Site:
    return Site.checked({k: v for k, v in context.node_config.items() if k not in _PARTITION_KEYS})


def assignment(message: Message, context: Context) -> Assignment:
    order = Instructions.read(message.content)
    config = order.config
    if is_simulated(context):
        plugins.look_in(config.plugin_dir)
        client = int(context.node_config["partition-id"])
        return Assignment(prepare(config), client, order.round, config, order.forget)

    site = site_of(context)
    plugins.look_in(site.plugin_dir)
    config = config.model_copy(update={"data_dir": site.data_dir or str(default_data_dir())})
    if site.data:
        data = prepare_site(
            config,
            site,
            order.classes,
            order.shape,
            evaluates=order.sites_evaluate,
            skips_untold=True,
        )
    elif config.dataset in AT_SITES:
        raise UnusableDataError("this site was started without data=PATH")
    else:
        whole, share = prepare(config, order.root_size), order.share % config.clients
        odd_test = whole.odd_test if share == ODD_SITE else None
        data = replace(whole, only_share=whole.shares[share], odd_test=odd_test)
    # The site is a federation of one, in which only its own settings say whether it attacks.
    own = site.model_dump(exclude={"data", "data_dir", "target"}, exclude_none=True)
    named = numbered(
        wanted_classes(site.model_dump(by_alias=True, exclude_none=True)), data.classes
    )
    own |= {key.replace("-", "_"): value for key, value in named.items()}
    alone = own | {"clients": 1, "fraction_train": 1.0, "malicious_fraction": 1.0}
    return Assignment(
        replace(data, config=config.model_copy(update=alone)), 0, order.round, config, order.forget
    )
