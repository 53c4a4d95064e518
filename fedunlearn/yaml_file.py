"""Reads a YAML file of settings. Every value stays text, so that `007` and `no` survive."""

from pathlib import Path
from typing import Any

import yaml

from fedunlearn.errors import BadInput
from fedunlearn.text_file import read_text

MOST_BYTES = 256_000
MOST_VALUES = 20_000
DEEPEST = 12
NOTHING = "tag:yaml.org,2002:null"
MERGE = "<<"


def read_yaml(file: Path) -> dict[str, Any]:
    try:
        root = yaml.compose(read_text(file, max_bytes=MOST_BYTES), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split()).replace('"<unicode string>", ', "")
        raise BadInput(f"Cannot read {file}: {cause}") from None
    budget = iter(range(MOST_VALUES))

    def value(node: yaml.Node, depth: int) -> Any:
        # Aliases let a few lines stand for millions of values, or for themselves.
        if next(budget, None) is None or depth > DEEPEST:
            raise BadInput(f"{file} is too large for settings, or too deeply nested.")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag == NOTHING else node.value.strip()
        if isinstance(node, yaml.SequenceNode):
            return [value(item, depth + 1) for item in node.value]
        mapping = {}
        for key, item in node.value:
            if (name := str(value(key, depth + 1))) in mapping:
                raise BadInput(f'{file} gives "{name}" again in line {key.start_mark.line + 1}.')
            mapping[name] = value(item, depth + 1)
        inherited = mapping.pop(MERGE) if isinstance(mapping.get(MERGE), dict) else {}
        return inherited | mapping

    tree = value(root, 0) if root else None
    if not isinstance(tree, dict | None):
        raise BadInput(f'{file} must hold settings as "key: value" lines.')
    return tree or {}
