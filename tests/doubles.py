"""A stand-in for Flower's transport. The ServerApp's and ClientApp's code are the real ones."""

import uuid

from flwr.app import Context, Error, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from clients.app import app
from fedunlearn.errors import Failure, one_line
from fedunlearn.flower.messages import Order, unpack
from server.steps import carry_out


class DirectGrid:
    """Hands each message to the ClientApp. `tamper(client, reply)` may alter or drop a reply."""

    def __init__(self):
        TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = 1, 1, 1
        self.sent = []
        self.tamper = lambda client, reply: reply
        self.reorder = list

    def get_node_ids(self):
        return range(100, 120)

    def send_and_receive(self, messages, *, timeout):
        assert timeout > 0
        replies = []
        for message in messages:
            message.metadata.__dict__["_message_id"] = str(uuid.uuid4())
            client = unpack(message.content, Order).client
            self.sent.append((client, message.metadata.message_type))
            context = Context(1, message.metadata.dst_node_id, {}, RecordDict(), self.run_config)
            try:
                reply = app(message, context)
            except Exception as error:
                reply = Message(Error(2, str(error)), reply_to=message)
            replies.append(self.tamper(client, reply))
        return self.reorder([reply for reply in replies if reply is not None])

    def run_job(self, federation, job, report):
        self.run_config = {"directory": str(federation.directory)}
        try:
            return carry_out(job, federation, self, report)
        except Failure as error:
            raise Failure(one_line(error)) from None

    @property
    def contacted(self):
        return {client for client, _ in self.sent}
