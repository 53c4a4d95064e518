"""The base of every typed value that is stored as JSON or crosses between processes."""

from pydantic import BaseModel, ConfigDict


class Document(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)
