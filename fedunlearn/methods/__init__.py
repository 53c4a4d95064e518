"""The ways to forget, one a file. This registry imports none of them, so `--help` stays quick.

A method's file has a frozen `Settings` class. One that needs only the requester's data also has
`unlearn(model, survey, settings, rng)`; any other is run by a strategy of the same name.
"""

import importlib
from dataclasses import dataclass
from enum import Enum
from types import ModuleType

from fedunlearn.configuration import Given, Section, parse
from fedunlearn.errors import unknown

DEFAULT = "maverick"
PREFIX = "method."


class Needs(Enum):
    REQUESTER = "the requester's data"
    OTHERS = "every remaining client"
    EVERYONE = "the requester and every other client"
    HISTORY = "stored updates"


@dataclass(frozen=True)
class Method:
    name: str
    needs: Needs
    summary: str
    exact: bool = False
    steered: bool = False
    """It aims at the membership test, so passing that test is no evidence for it."""
    unattended: bool = False
    """It may be applied although the requester is gone, or will not measure the result."""

    @property
    def module(self) -> ModuleType:
        return importlib.import_module(f"{__name__}.{self.name.replace('-', '_')}")

    def settings(self, given: Given) -> Section:
        """Validate the `method.` keys that the user gave."""
        settings: Section = parse(self.module.Settings, given, prefix=PREFIX)
        return settings


METHODS = {
    method.name: method
    for method in (
        Method(
            "maverick",
            Needs.REQUESTER,
            "Maverick, calibrated so that it needs no tuning",
            steered=True,
        ),
        Method("maverick-paper", Needs.REQUESTER, "Maverick's Eq. 5 as printed"),
        Method(
            "retrain", Needs.OTHERS, "Train again without the data", exact=True, unattended=True
        ),
        Method("fed-finetune", Needs.OTHERS, "Five more rounds without the data"),
        Method("fedcdp", Needs.EVERYONE, "Prune the data's channels, then fine-tune"),
        Method(
            "fedrecovery",
            Needs.HISTORY,
            "Subtract the client's share of the updates",
            unattended=True,
        ),
        Method("fedquit", Needs.REQUESTER, "Distil from a teacher that denies the label"),
        Method("pga", Needs.REQUESTER, "Projected gradient ascent"),
    )
}


def find_method(name: str) -> Method:
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    return METHODS[name]
