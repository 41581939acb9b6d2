"""Small models with known cards, and a reader for those cards."""

import re
from html import unescape

import torch
from torch import nn

import torchlens_nb as tl


class Loop(nn.Module):
    """One layer run several times, a tied head, a buffer and a module that never runs."""

    def __init__(self, passes=2):
        super().__init__()
        self.passes = passes
        self.fc = nn.Linear(4, 4)
        self.head = nn.Linear(4, 4, bias=False)
        self.head.weight = self.fc.weight
        self.spare = nn.Linear(3, 2)
        self.register_buffer("shift", torch.ones(4))

    def forward(self, x):
        for _ in range(self.passes):
            x = self.fc(x).relu()
        return self.head(x + self.shift)


def loop(passes=2, **settings):
    return tl.trace(Loop(passes), torch.randn(3, 4), **settings)


def failed():
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(6, 2))
    return tl.trace(model, torch.ones(3, 4), options=tl.options.CaptureOptions(on_error="return"))


def poisoned(**settings):
    model = Loop()
    model.fc.bias.data[2] = torch.nan
    return tl.trace(model, torch.ones(3, 4), **settings)


def words(html):
    """The text of some HTML, with its spacing evened out."""
    return " ".join(unescape(re.sub(r"<[^>]*>", "", html)).split())


def unfolded(html):
    """The text that shows while every section is closed."""
    return words(re.sub(r"</summary>.*?</details>", "", html, flags=re.DOTALL))


def keys_in(html):
    return [unescape(key) for key in re.findall(r"<code[^>]*>(.*?)</code>", html)]
