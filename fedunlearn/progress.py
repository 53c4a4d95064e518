"""What a run tells the command that is waiting for it."""

from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from fedunlearn.documents import Document
from fedunlearn.receipt import Receipt


class Started(Document):
    news: Literal["started"] = "started"
    pid: int


class Progress(Document):
    news: Literal["progress"] = "progress"
    task: str
    done: int
    total: int
    detail: str = ""


class Notice(Document):
    news: Literal["notice"] = "notice"
    text: str
    is_warning: bool = True


class Issued(Document):
    news: Literal["issued"] = "issued"
    receipt: Receipt


class Ended(Document):
    """A run has succeeded only if it says so; Flower's own exit code cannot be trusted for that."""

    news: Literal["ended"] = "ended"
    error: str | None = None


News = Started | Progress | Notice | Issued | Ended
NEWS: TypeAdapter[News] = TypeAdapter(Annotated[News, Field(discriminator="news")])
Reporter = Callable[[News], None]
