"""Answers the server's question for new requests. It comes often, so it needs no torch."""

from contextlib import suppress

from flwr.app import Context, Message

from clients.place import find_site
from fedunlearn.errors import Damaged
from fedunlearn.flower import messages
from fedunlearn.flower.messages import MOST_FILINGS, Inquiry, InquiryReply
from fedunlearn.store.mailbox import Mailbox, is_lost


def answer(message: Message, context: Context) -> Message:
    order = messages.unpack(message.content, Inquiry)
    mailbox = Mailbox(site := find_site(order, context))
    for request in order.excluded:
        with suppress(Damaged):  # that stops its training, but not its other requests
            site.exclude(request)
    erased, receipts, kept = mailbox.take(order.delivery), mailbox.receipts(), mailbox.summary()
    is_expected = kept is None or kept.head == order.replaces
    if order.summary and is_expected:
        mailbox.keep_summary(kept := order.summary)
    reply = InquiryReply(
        filings=mailbox.unheard()[:MOST_FILINGS],
        held={request: receipt.ledger_head for request, receipt in receipts.items()},
        lost=[receipt for receipt in receipts.values() if is_lost(receipt, order.delivery.heard)],
        erased=erased,
        summary_head=kept and kept.head,
        summary=None if is_expected else kept,
    )
    return Message(messages.pack(reply), reply_to=message)
