"""How much of a message has arrived in Flower's object store, and how large it is once unpacked."""

import json

from flwr.supercore.constant import HEAD_BODY_DIVIDER
from flwr.supercore.inflatable.inflatable_object import get_object_head_values_from_object_content
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore

# What an object costs to send beside its content: its hash, twice, and a request's other fields.
OBJECT_OVERHEAD = 256


def is_whole(store: InMemoryObjectStore, root: str) -> bool:
    seen, ahead = {root}, [root]
    while ahead:
        entry = store.store.get(ahead.pop())
        if entry is None or not entry.is_available:
            return False
        ahead += set(entry.child_object_ids) - seen
        seen.update(entry.child_object_ids)
    return True


def unpacked_size(store: InMemoryObjectStore, root: str, limit: float = float("inf")) -> int:
    """The bytes of a whole message. Counting stops once they pass `limit`.

    Flower sends equal parts only once, so a few megabytes can unpack to any size.
    """
    size, ahead = 0, [root]
    while ahead and size <= limit:
        entry = store.store[ahead.pop()]
        parts = _parts(entry.content)
        if sorted(set(parts)) != sorted(entry.child_object_ids):
            raise ValueError("an object's parts are not the ones that were announced")
        size += OBJECT_OVERHEAD * len(parts) + len(entry.content)
        ahead += parts
    return size


def _parts(content: bytes) -> list[str]:
    """The objects that this one is made of, each as often as it is used."""
    if content.startswith(b"ArrayChunk "):
        return []
    kind, children, _ = get_object_head_values_from_object_content(content)
    if kind not in ("Array", "ArrayRecord", "RecordDict"):
        return children
    body = json.loads(content.partition(HEAD_BODY_DIVIDER)[2])
    return [children[at] for at in body["arraychunk_ids"]] if kind == "Array" else [*body.values()]
