"""Sending messages to deployed sites under a deadline that holds."""

import logging
import threading
import time
from collections.abc import Sequence

import httpx
from flwr.app import Message
from flwr.serverapp import Grid

from fedthorn.launch.flower_internals import UNKNOWN_ERROR, error_reply

POLL_SECONDS = 1.0

log = logging.getLogger("flwr")


def exchange(grid: Grid, messages: Sequence[Message], timeout: float) -> list[Message]:
    """The replies that arrive in time.

    Flower's `send_and_receive` blocks past its timeout on a site that died in mid-upload, and
    raises on a reply that it cannot decode. So each reply is pulled in a thread of its own.
    """
    deadline = time.monotonic() + timeout
    for message in messages:
        message.metadata.ttl = timeout  # a site that comes back must not work through old rounds
    replies: list[Message] = []

    def pull(message: Message, message_id: str) -> None:
        while time.monotonic() < deadline:
            try:
                if pulled := list(grid.pull_messages([message_id])):
                    replies.append(pulled[0])
                    return
            except httpx.TransportError as error:
                log.warning("Cannot reach the SuperLink: %s", error)
            except Exception as error:  # a site can put anything in its reply
                reason = f"the reply could not be decoded ({type(error).__name__})"
                replies.append(error_reply(message, UNKNOWN_ERROR, reason))
                return
            time.sleep(POLL_SECONDS)

    pushed = zip(messages, grid.push_messages(list(messages)), strict=False)
    threads = [threading.Thread(target=pull, args=pair, daemon=True) for pair in pushed if pair[1]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    return list(replies)
