"""A small model in several editions, and notes on it."""

import torch
from torch import nn

import torchlens_nb as tl
from torchlens_nb.records.notes import Anchor, Camera, Message, Notes, Thread, View


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.up, self.down = nn.Linear(4, width), nn.Linear(width, 4)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Net(nn.Module):
    """Its ops are linear_1_1, relu_1_2, linear_2_3, add_1_4, tanh_1_5 and linear_3_6."""

    def __init__(self, *, width=4, norm=False, squash=True, block="block"):
        super().__init__()
        self.norm = nn.LayerNorm(4) if norm else None
        self.add_module(block, Block(width))
        self.head = nn.Linear(4, 2)
        self.squash, self.block_name = squash, block

    def forward(self, x):
        x = getattr(self, self.block_name)(self.norm(x) if self.norm else x)
        return self.head(x.tanh() if self.squash else x)


def trace_net(**edition):
    return tl.trace(Net(**edition), torch.ones(2, 4))


def thread_on(kind, key, source=""):
    message = Message("Ada", f"About {key}", "2026-01-02T03:04:05Z")
    return Thread(
        f"{kind}-{source}-{key}".replace("/", ""), Anchor(kind, key, source), False, (message,)
    )


def view_of(name, key="relu_1_2"):
    opened = (Anchor("call", "block"),)
    return View(name, name.title(), "A note", Camera(80.0, 150.0, 1.25), Anchor("op", key), opened)


NOTES = Notes(
    views=(view_of("inside"),),
    steps=(view_of("first", "linear_1_1"), view_of("second", "add_1_4")),
    threads=(
        thread_on("op", "tanh_1_5"),
        thread_on("call", "block"),
        thread_on("edge", "linear_2_3", "relu_1_2"),
        thread_on("param", "head.weight"),
    ),
    opening="inside",
)


def annotated(notes=NOTES):
    log = trace_net()
    log.recording.notes = notes
    return log
