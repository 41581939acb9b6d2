"""Our settings at their defaults. Copy what you want into your own ipython_config.py.

In a notebook the same are set with, for example, `%config TorchLens.height = 800`.
"""

c = get_config()  # noqa: F821

## Show the explorer below the card of a trace.
# c.TorchLens.auto_explore = True

## The explorer's height in pixels, from 200 to 4000.
# c.TorchLens.height = 620

## The most that one message to the explorer may hold, from 64 KiB to 1 MiB.
# c.TorchLens.max_message_bytes = 1048576

## Take a trace out of Out[n] once it has been replaced, to free its tensors.
# c.TorchLens.forget_replaced = True
