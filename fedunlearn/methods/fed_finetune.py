"""More FedAvg rounds on the retained data: the Maverick paper's FT baseline."""

from pydantic import Field

from fedunlearn.configuration import Section


class Settings(Section):
    rounds: int = Field(5, ge=1)
