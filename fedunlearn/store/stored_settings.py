"""Keeps a federation's settings from changing once it exists."""

from pathlib import Path

from fedunlearn.configuration import Given, dotted, parse
from fedunlearn.errors import BadInput
from fedunlearn.settings import Settings
from fedunlearn.store.federation import Federation, exists


def settings_for(directory: Path, given: Given) -> Settings:
    """Settle what `train` runs with. An existing federation's own settings cannot change."""
    if not exists(directory):
        return parse(Settings, given)
    state = Federation(directory).state
    stored = dotted(state.settings.model_dump())
    settings = parse(Settings, stored | {"rounds": state.planned_rounds} | given)
    for key, value in dotted(settings.model_dump()).items():
        is_fixed = key != "rounds" and not key.startswith("runtime.")
        if key in given and is_fixed and value != stored.get(key):
            raise BadInput(
                f"{directory} was created with {key}={stored.get(key)}, not {value}; "
                "leave the setting out, or train in a new directory."
            )
    return settings
