"""Flower hands a client's error text to the server as it is. This cleans it of paths and ids."""

import re
from collections.abc import Iterable
from logging import ERROR

from flwr.app import Error, Message
from flwr.common import log
from flwr.common.constant import ErrorCode

from fedunlearn.errors import one_line

QUOTED = re.compile(r"""(?<!\w)(['"]).*\1""")
# A path may have spaces, so all from its start to the end of its clause goes.
PATH = re.compile(r"\S*[/\\].*?(?=[:;,] |\.?$)")
FILE = re.compile(r"\S+\.[A-Za-z]\w{1,11}\b")
REMOVED = "[removed]"


def error_reply(message: Message, error: Exception, names: Iterable[str] = ()) -> Message:
    """The whole error goes to the client's own log."""
    log(ERROR, "Could not answer a %s message", message.metadata.message_type, exc_info=error)
    reason = cleaned(one_line(error), names)
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def cleaned(text: str, names: Iterable[str]) -> str:
    """`names` are the site's ids."""
    for pattern in (QUOTED, PATH, FILE):
        text = pattern.sub(REMOVED, text)
    for name in sorted({name for name in names if name and name in text}, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", REMOVED, text)
    return text
