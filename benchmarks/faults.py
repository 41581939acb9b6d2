"""The time to trace a model whose weights are all NaN, verdict included, over a healthy trace."""

import copy

import torch
import transformers

import torchlens_nb as tl
from benchmarks import common


def language_model(kind: str, layers: int) -> tuple[torch.nn.Module, torch.Tensor]:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 100, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=layers, **sizes, **heads)
    return transformers.AutoModel.from_config(config).eval(), torch.randint(3, 100, (1, 16))


WORKLOADS = {
    "Llama of width 32, 6 layers": lambda: language_model("llama", 6),
    "Llama of width 32, 120 layers": lambda: language_model("llama", 120),
    # Its norms compute with their weights alone, so each adds an origin.
    "Gemma of width 32, 60 layers": lambda: language_model("gemma", 60),
    "500 tiny blocks": common.blocks,
    "GPT-2, 128 tokens": common.gpt2,
    "ResNet-50, one image": common.resnet50,
}


def row(name: str) -> list[str]:
    healthy, x = WORKLOADS[name]()
    ruined = copy.deepcopy(healthy)
    for weight in ruined.parameters():
        weight.fill_(torch.nan)
    runs = {
        "healthy": lambda: tl.trace(healthy, x).health,
        "ruined": lambda: tl.trace(ruined, x).health,
    }
    seconds = common.interleaved(runs, 3)
    ratio = seconds["ruined"] / seconds["healthy"]
    return [name, f"{seconds['healthy'] * 1e3:.0f} ms", f"{ratio:.1f}x", "5x"]


def main() -> None:
    with torch.no_grad():
        rows = [row(name) for name in WORKLOADS]
    common.print_table(["workload", "healthy trace", "all weights NaN", "target"], rows)


if __name__ == "__main__":
    main()
