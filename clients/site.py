"""Finds a message's site: a deployed node has its own, and a simulated one plays any."""

from pathlib import Path

from flwr.app import Context

from fedunlearn.deployment.node_config import read_node_config
from fedunlearn.errors import Failure
from fedunlearn.flower.messages import SiteIns
from fedunlearn.settings import Runtime
from fedunlearn.store.site import Site


def find_site(ins: SiteIns, context: Context) -> Site:
    if own := read_node_config(context.node_config):
        return Site(ins.client, own.directory)
    return Site.simulated(Path(str(context.run_config["directory"])), ins.client)


def open_site(ins: SiteIns, context: Context) -> Site:
    """Open a message's site, and first exclude the requests that the message lists."""
    site = find_site(ins, context)
    if not site.exists():
        raise Failure("its files are gone")
    for request in ins.excluded:
        site.exclude(request)
    return site


def runtime_of(ins: SiteIns, context: Context) -> Runtime:
    """Return the runtime settings. A deployed site has its own."""
    own = read_node_config(context.node_config)
    return own.runtime if own else ins.runtime
