"""Small runs for the tests of reports and files, and a reader of what a report says."""

import base64
import io
import json
import re
from html import unescape

import numpy as np
import torch
from PIL import Image
from torch import nn

import torchlens_nb as tl

RETURN = tl.options.CaptureOptions(on_error="return")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))

    def forward(self, x):
        return x + self.mlp(x)


class Net(nn.Module):
    """Four blocks. The `fault` "nan" spoils a weight of the third, and "shape" makes it fail."""

    def __init__(self, fault=None):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        self.head = nn.Linear(8, 3)
        if fault == "nan":
            self.blocks[2].mlp[0].weight.data[1, 3] = torch.nan
        elif fault == "shape":
            self.blocks[2].mlp[2] = nn.Linear(5, 8)

    def forward(self, x):
        return self.head(self.blocks(x))


def build(fault=None):
    return Net(fault), (torch.randn(2, 8),)


def run(fault=None, **keywords):
    model, args = build(fault)
    return tl.trace(model, *args, options=RETURN, **keywords)


def pixels_of(png):
    return np.array(Image.open(io.BytesIO(png)).convert("RGB"))


class Report:
    """Writes a report and reads it back. Keywords are those of the options."""

    def __init__(self, log, folder, arrays="frontier", graph="collapsed", **options):
        options = tl.options.HtmlReportOptions(**options)
        self.path = tl.export.html(log, folder / "report.html", arrays, graph, options)
        self.html = self.path.read_text("utf-8")
        self.manifest = self.json("tl-manifest")
        self.rows = [unescape(label) for label in re.findall(r'<tr id="op-(.*?)"', self.html)]
        pngs = re.findall(r'<img src="data:image/png;base64,(.*?)"', self.html)
        self.images = [pixels_of(base64.b64decode(png)) for png in pngs]

    def json(self, name):
        return json.loads(re.search(f'id="{name}".*?>(.*?)</script>', self.html, re.DOTALL)[1])

    def text(self, name):
        """The words of one section, or of the banner or the verdict."""
        part = re.search(f'id="{name}".*?>(.*?)(<section|</section|</header)', self.html, re.DOTALL)
        return " ".join(unescape(re.sub(r"<[^>]*>", " ", part[1])).split())
