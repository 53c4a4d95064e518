"""What `client start` tells the ClientApp. Flower keeps a node's config at the node."""

from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote, unquote

from fedunlearn.schema import Document
from fedunlearn.settings import Runtime


class NodeConfig(Document):
    directory: Path
    runtime: Runtime

    def flag(self) -> str:
        """Encoded, because Flower's flag has no way to quote every path."""
        return f'site="{quote(self.model_dump_json(), safe="")}"'


def read_node_config(config: Mapping[str, object]) -> NodeConfig | None:
    text = config.get("site")
    return NodeConfig.model_validate_json(unquote(str(text))) if text else None
