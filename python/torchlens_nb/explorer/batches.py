"""Answers several requests in as few messages as possible.

Jupyter wraps each message to the kernel in two of its own, and redraws its status for them. That
costs more than most answers, so the browser sends all that one click needs as `{batch: [...]}`.
"""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

# A message and its binary buffers.
Reply = tuple[dict[str, Any], Sequence[bytes]]

# Jupyter's own headers, which travel in the same message.
HEADER_BYTES = 768
# Answers that are ready are sent after this long, and do not wait for the rest of a slow batch.
PATIENCE_S = 0.05


def size_of(reply: Reply) -> int:
    return len(json.dumps(reply[0])) + sum(map(len, reply[1]))


def packed(replies: Iterable[Reply], max_bytes: int) -> Iterator[Reply]:
    """The replies in batches that fit a message. Each says how many of the buffers are its own."""
    batch: list[dict[str, Any]] = []
    buffers: list[bytes] = []
    size, since = HEADER_BYTES, time.monotonic()
    for content, own in replies:
        entry = {**content, "buffers": len(own)}
        if batch and size + size_of((entry, own)) > max_bytes:
            yield {"batch": batch}, buffers
            batch, buffers, size = [], [], HEADER_BYTES
        batch.append(entry)
        buffers += own
        size += size_of((entry, own))
        if time.monotonic() - since > PATIENCE_S:
            yield {"batch": batch}, buffers
            batch, buffers, size, since = [], [], HEADER_BYTES, time.monotonic()
    if batch:
        yield {"batch": batch}, buffers
