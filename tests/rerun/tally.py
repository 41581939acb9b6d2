"""A list for a test's own counts, which undoing a run leaves alone."""

import threading


class Tally:
    """An object with a lock is taken to be shared with other threads."""

    def __init__(self):
        self._lock, self._items = threading.Lock(), []

    def append(self, item):
        self._items.append(item)

    def __len__(self):
        return len(self._items)

    def __getitem__(self, index):
        return self._items[index]
