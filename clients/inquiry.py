"""Answers the server's question for new requests. It comes often, so it needs no torch."""

from flwr.app import Context, Message

from clients.place import open_site
from fedunlearn.flower import messages
from fedunlearn.flower.messages import MOST_FILINGS, Inquiry, InquiryReply
from fedunlearn.store.mailbox import Heard, Mailbox


def answer(message: Message, context: Context) -> Message:
    order = messages.unpack(message.content, Inquiry)
    mailbox = Mailbox(open_site(order, context))
    heard = Heard(
        name=order.client, requests=order.excluded, proposed=order.proposed, errors=order.errors
    )
    mailbox.take(heard, order.receipts)
    reply = InquiryReply(filings=mailbox.unheard()[:MOST_FILINGS])
    return Message(messages.pack(reply), reply_to=message)
