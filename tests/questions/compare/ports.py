"""One small language model written three ways, with mistakes that can be planted in block 1."""

import copy
import math

import torch
from torch import nn
from torch.nn import functional as F
from transformers import GPT2Config, GPT2LMHeadModel


def reference(attention="sdpa", layers=3):
    torch.manual_seed(0)
    sizes = {"n_layer": layers, "n_head": 4, "n_embd": 32, "vocab_size": 50, "n_positions": 16}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, attn_implementation=attention)
    model = GPT2LMHeadModel(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def linear(weight, bias):
    layer = nn.Linear(*weight.shape)
    layer.load_state_dict({"weight": weight.T, "bias": bias})
    return layer


class Norm(nn.Module):
    def __init__(self, source, eps):
        super().__init__()
        self.gain, self.shift, self.eps = *copy.deepcopy((source.weight, source.bias)), eps

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        spread = centred.pow(2).mean(-1, keepdim=True) + self.eps
        return centred * spread.rsqrt() * self.gain + self.shift


class Layer(nn.Module):
    """`style` is "fused", "written out", or "heads", which has projections for each head."""

    def __init__(self, block, style, bug):
        super().__init__()
        self.style, self.bug, self.heads = style, bug, block.attn.num_heads
        self.first = copy.deepcopy(block.ln_1)
        self.second = Norm(block.ln_2, 0.1 if bug == "eps" else 1e-5)
        count = 3 * self.heads if style == "heads" else 3
        qkv = block.attn.c_attn
        pieces = zip(qkv.weight.chunk(count, 1), qkv.bias.chunk(count), strict=True)
        self.qkv = nn.ModuleList(linear(*piece) for piece in pieces)
        others = block.attn.c_proj, block.mlp.c_fc, block.mlp.c_proj
        self.out, self.up, self.down = (linear(m.weight, m.bias) for m in others)
        if bug in ("transposed", "transposed key"):
            weight = (self.out if bug == "transposed" else self.qkv[1]).weight
            weight.data = weight.data.T.contiguous()
        if bug == "not loaded":
            self.qkv[1].reset_parameters()
        if bug == "no bias":
            self.down.bias = None

    def attend(self, q, k, v):
        scale = 1.0 if self.bug == "scale" else 1 / math.sqrt(q.shape[-1])
        if self.style == "fused":
            return F.scaled_dot_product_attention(
                q, k, v, is_causal=self.bug != "mask", scale=scale
            )
        hidden = torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool)
        scores = ((q * scale) @ k.mT).masked_fill(hidden.triu(1 + (self.bug == "mask")), -1e9)
        return scores.softmax(-1) @ v

    def forward(self, x):
        y = self.first(x)
        if self.style == "heads":
            each = (self.qkv[head :: self.heads] for head in range(self.heads))
            mixed = torch.cat([self.attend(*(w(y) for w in three)) for three in each], -1)
        else:
            q, k, v = (w(y).unflatten(-1, (self.heads, -1)).transpose(-2, -3) for w in self.qkv)
            heads = self.attend(*((k, q, v) if self.bug == "swapped" else (q, k, v)))
            mixed = (heads if self.bug == "merge" else heads.transpose(-2, -3)).reshape(x.shape)
        x = x + self.out(mixed)
        wide = self.up(self.second(x))
        if self.bug == "tanh":
            return x + self.down(wide.tanh())
        return x + self.down(F.gelu(wide, approximate="none" if self.bug == "gelu" else "tanh"))


class Port(nn.Module):
    def __init__(self, model, style="fused", bug=None):
        super().__init__()
        body, self.bug = model.transformer, bug
        self.words, self.places, self.last = copy.deepcopy((body.wte, body.wpe, body.ln_f))
        self.layers = nn.Sequential(
            *(Layer(block, style, bug if i == 1 else None) for i, block in enumerate(body.h))
        )
        if bug == "wrong layer":
            self.layers[1].up = self.layers[0].up
        self.eval()

    def forward(self, tokens):
        start = int(self.bug == "positions")
        x = self.words(tokens) + self.places.weight[start : start + tokens.shape[-1]]
        x = self.layers(x)
        return (x if self.bug == "no last norm" else self.last(x)) @ self.words.weight.T
