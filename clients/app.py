"""The ClientApp.

Flower loads this before it starts Ray, so torch, which takes seconds, is imported only on use.
"""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    from clients import work

    return work.train(message, context)


@app.train("unlearn")
def unlearn(message: Message, context: Context) -> Message:
    from clients import work

    return work.unlearn(message, context)


@app.evaluate("candidate")
def measure(message: Message, context: Context) -> Message:
    from clients import work

    return work.measure(message, context)


@app.evaluate("audit")
def audit(message: Message, context: Context) -> Message:
    from clients import work

    return work.audit(message, context)


@app.query("channels")
def channels(message: Message, context: Context) -> Message:
    from clients import work

    return work.channels(message, context)
