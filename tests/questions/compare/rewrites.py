"""A small transformer whose every step has several right spellings, and several wrong ones."""

import math
import random

import torch
from torch import nn
from torch.nn import functional as F


class Step(nn.Module):
    spellings, mistakes = 3, ()

    def __init__(self, spelling, mistake=None):
        super().__init__()
        self.spelling, self.mistake = spelling, mistake


class Norm(Step):
    mistakes = ("unbiased", "eps", "not centred", "no shift")

    def load(self, gain, shift):
        self.gain, self.shift = nn.Parameter(gain.clone()), nn.Parameter(shift.clone())

    def forward(self, x):
        eps = 0.05 if self.mistake == "eps" else 1e-5
        shift = None if self.mistake == "no shift" else self.shift
        if self.spelling == 0 and self.mistake not in ("unbiased", "not centred"):
            return F.layer_norm(x, x.shape[-1:], self.gain, shift, eps)
        centred = x if self.mistake == "not centred" else x - x.mean(-1, keepdim=True)
        if self.spelling == 1 or self.mistake == "unbiased":
            y = centred / (x.var(-1, self.mistake == "unbiased", True) + eps).sqrt()
        else:
            y = centred * (centred.pow(2).mean(-1, keepdim=True) + eps).rsqrt()
        return y * self.gain if shift is None else y * self.gain + shift


class Dense(Step):
    spellings, mistakes = 4, ("transposed", "no bias", "larger")

    def load(self, weight, bias):
        if self.mistake == "transposed":
            weight = weight.T.reshape(weight.shape)
        weight = weight * (1.03 if self.mistake == "larger" else 1)
        self.weight = nn.Parameter((weight if self.spelling % 3 == 0 else weight.T).contiguous())
        self.bias = None if self.mistake == "no bias" else nn.Parameter(bias.clone())

    def forward(self, x):
        if self.spelling == 0:
            return F.linear(x, self.weight, self.bias)
        if self.spelling == 1 and self.bias is not None:
            return torch.addmm(self.bias, x.flatten(0, 1), self.weight).unflatten(0, x.shape[:2])
        y = torch.einsum("bti,oi->bto", x, self.weight) if self.spelling == 3 else x @ self.weight
        return y if self.bias is None else y + self.bias


class Project(Step):
    spellings = 2

    def load(self, weight, bias, choose):
        pieces = 3 if self.spelling else 1
        self.parts = nn.ModuleList(choose(Dense, f"parts.{at}") for at in range(pieces))
        for part, *tensors in zip(
            self.parts, weight.chunk(pieces), bias.chunk(pieces), strict=True
        ):
            part.load(*tensors)

    def forward(self, x):
        return [part(x) for part in self.parts] if self.spelling else self.parts[0](x).chunk(3, -1)


class Split(Step):
    mistakes = ("no transpose", "interleaved")

    def forward(self, x, heads):
        rows, tokens, _ = x.shape
        if self.mistake == "no transpose":
            return x.reshape(rows, heads, tokens, -1)
        if self.mistake == "interleaved":
            return x.unflatten(-1, (-1, heads)).permute(0, 3, 1, 2)
        if self.spelling == 0:
            return x.view(rows, tokens, heads, -1).transpose(1, 2)
        if self.spelling == 1:
            return x.unflatten(-1, (heads, -1)).permute(0, 2, 1, 3).contiguous()
        return torch.stack(x.chunk(heads, -1), 1)


class Rotate(Step):
    spellings, mistakes = 2, ("other pairing", "backwards", "base")

    def forward(self, x):
        half, base = x.shape[-1] // 2, 10 if self.mistake == "base" else 100
        angles = torch.outer(
            torch.arange(x.shape[-2]).float(), base ** -(torch.arange(half) / half)
        )
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        sin = -sin if self.mistake == "backwards" else sin
        if self.mistake == "other pairing":
            a, b = x[..., ::2], x[..., 1::2]
            return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)
        a, b = x[..., :half], x[..., half:]
        if self.spelling:
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
        return x * torch.cat([cos, cos], -1) + torch.cat([-b, a], -1) * torch.cat([sin, sin], -1)


class Attend(Step):
    mistakes = ("no mask", "mask shifted", "scale", "axis", "swapped")

    def forward(self, q, k, v):
        q, k = (k, q) if self.mistake == "swapped" else (q, k)
        scale, tokens = (
            1 / (q.shape[-1] if self.mistake == "scale" else q.shape[-1] ** 0.5),
            q.shape[2],
        )
        if self.spelling == 0 and self.mistake not in ("mask shifted", "axis"):
            causal = self.mistake != "no mask"
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale)
        first = {"no mask": tokens, "mask shifted": 2}.get(self.mistake, 1)
        if self.spelling == 1:
            hidden = torch.ones(tokens, tokens, dtype=torch.bool).triu(first)
            scores = (q @ k.transpose(-1, -2) * scale).masked_fill(hidden, -math.inf)
        else:
            mask = torch.full((tokens, tokens), torch.finfo(q.dtype).min, dtype=q.dtype).triu(first)
            scores = torch.einsum("bhqd,bhkd->bhqk", q * scale, k) + mask
        return scores.softmax(-2 if self.mistake == "axis" else -1) @ v


class Merge(Step):
    mistakes = ("no transpose", "interleaved")

    def forward(self, x):
        rows, _, tokens, _ = x.shape
        if self.mistake:
            x = x.permute(0, 2, 3, 1) if self.mistake == "interleaved" else x
            return x.reshape(rows, tokens, -1)
        if self.spelling == 0:
            return x.transpose(1, 2).contiguous().view(rows, tokens, -1)
        return (
            x.permute(0, 2, 1, 3).flatten(2) if self.spelling == 1 else torch.cat(x.unbind(1), -1)
        )


class Activate(Step):
    spellings, mistakes = 2, ("relu", "silu", "quick")

    def forward(self, x):
        if self.mistake:
            return (
                x * (1.702 * x).sigmoid()
                if self.mistake == "quick"
                else getattr(F, self.mistake)(x)
            )
        return 0.5 * x * (1 + (x / 2**0.5).erf()) if self.spelling else F.gelu(x)


class Block(nn.Module):
    def __init__(self, sizes, weights, choose):
        super().__init__()
        self.heads, self.is_rotary, width = sizes["heads"], sizes["rotary"], sizes["width"]
        steps = {"norm": Norm, "project": Project, "split": Split, "rotate": Rotate}
        steps |= {"attend": Attend, "merge": Merge, "out": Dense, "second": Norm, "up": Dense}
        for name, kind in (steps | {"activate": Activate, "down": Dense}).items():
            if name != "rotate" or self.is_rotary:
                self.add_module(name, choose(kind, name))

        def drawn(*shape):
            return torch.randn(shape, generator=weights) / shape[-1] ** (0.5 if shape[1:] else 0.4)

        for norm in (self.norm, self.second):
            norm.load(1 + drawn(width), drawn(width))
        fused = drawn(3 * width, width), drawn(3 * width)
        self.project.load(*fused, lambda kind, name: choose(kind, f"project.{name}"))
        hidden = sizes["hidden"]
        for layer, shape in (
            (self.out, (width, width)),
            (self.up, (hidden, width)),
            (self.down, (width, hidden)),
        ):
            layer.load(drawn(*shape), drawn(shape[0]))

    def forward(self, x):
        q, k, v = (self.split(part, self.heads) for part in self.project(self.norm(x)))
        q, k = (self.rotate(q), self.rotate(k)) if self.is_rotary else (q, k)
        x = x + self.out(self.merge(self.attend(q, k, v)))
        return x + self.down(self.activate(self.up(self.second(x))))


def build(sizes, seed, planted=("", None)):
    """The weights follow from the sizes alone, and the spellings from the seed."""
    spellings, weights = random.Random(seed), torch.Generator().manual_seed(0)

    def block(at):
        def choose(kind, name):
            mistake = planted[1] if planted[0] == f"{at}.{name}" else None
            return kind(spellings.randrange(kind.spellings), mistake)

        return Block(sizes, weights, choose)

    return nn.Sequential(*map(block, range(sizes["blocks"])))


def random_case(seed):
    """A model, a right rewrite, a wrong one, the address and name of its mistake, and an input."""
    chance = random.Random(seed)
    # Few sizes, so that rows, tokens, heads and the width of a head often coincide.
    rows, tokens, heads, size = (chance.choice(s) for s in ((1, 4), (4, 8), (2, 4, 8), (4, 8)))
    sizes = {"heads": heads, "width": heads * size, "rotary": chance.random() < 0.5}
    sizes["hidden"] = sizes["width"] * chance.choice((1, 2))
    sizes["blocks"] = chance.choice((1, 1, 1, 2))
    right = build(sizes, 2 * seed + 1)
    places = [
        (address, mistake)
        for address, step in right.named_modules()
        for mistake in getattr(step, "mistakes", ())
        # A softmax is blind to the bias of keys.
        if (address[2:], mistake) != ("project.parts.1", "no bias")
    ]
    planted = chance.choice(places)
    x = torch.randn(rows, tokens, sizes["width"], generator=torch.Generator().manual_seed(seed))
    return build(sizes, 2 * seed), right, build(sizes, 2 * seed + 1, planted), planted, x
