"""What a capture costs in memory, and how its time grows with the number of ops."""

import gc
import multiprocessing
import os
import time
from pathlib import Path

import psutil
import torch

import torchlens_nb as tl
from benchmarks import common

MB = 1e6


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def peak_of(workload: str, save: str | None) -> tuple[int, int]:
    """The peak of this process during one run, and the run's distinct activation bytes."""
    model, x = getattr(common, workload)()
    x = x.expand(8, *x.shape[1:]).contiguous()
    with torch.no_grad():
        if save is None:
            model(x)
            return resident("VmHWM"), 0
        log = tl.trace(model, x, save=save)
    peak = resident("VmHWM")
    records = [op.record for op in log.ops]
    return peak, sum(op.nbytes for op in records if op.aliases is None)


def bytes_an_op() -> float:
    model, x = common.blocks(10_000)
    with torch.no_grad():
        tl.trace(*common.blocks(), save="none")
        gc.collect()
        before = psutil.Process().memory_info().rss
        log = tl.trace(model, x, save="none")
    return (psutil.Process().memory_info().rss - before) / len(log.ops)


def in_new_process(function, *args):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def peaks() -> None:
    rows = []
    for name, workload in (("GPT-2, 8 × 128 tokens", "gpt2"), ("ResNet-50, 8 images", "resnet50")):
        (plain, _), (everything, activations), (nothing, _) = (
            in_new_process(peak_of, workload, save) for save in (None, "all", "none")
        )
        sizes = [f"{size / MB:,.0f} MB" for size in (plain, activations)]
        ratios = [f"{(everything - plain) / activations:.2f}x", f"{nothing / plain:.2f}x"]
        rows.append([name, *sizes, *ratios])
    header = ["workload", "plain peak", "activations"]
    header += ["extra peak / activations (target 1.15x)", 'save="none" / plain (target 1.1x)']
    common.print_table(header, rows)


def growth() -> None:
    built = {4 * count: common.blocks(count) for count in (500, 5_000, 50_000)}
    with torch.no_grad():
        seconds = common.interleaved(
            {ops: lambda pair=pair: tl.trace(*pair) for ops, pair in built.items()}, rounds=3
        )
    each = {ops: total / ops for ops, total in seconds.items()}
    rows = [[f"{ops:,}", f"{t * 1e6:.0f} µs", f"{t / each[2000]:.2f}x"] for ops, t in each.items()]
    common.print_table(["ops", "time an op", "against 2,000 ops"], rows)


def llama_on_meta() -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(vocab_size=128_256, intermediate_size=14_336, num_key_value_heads=8)
    with torch.device("meta"):
        model, tokens = LlamaForCausalLM(config), torch.zeros(1, 2048, dtype=torch.long)
    start = time.perf_counter()
    log = tl.trace(model, tokens)
    seconds = time.perf_counter() - start
    print(f"Llama on meta: {log.num_params:,} parameters, {len(log.ops):,} ops, {seconds:.1f} s")


def main() -> None:
    # Otherwise glibc keeps freed tensors, and the peak varies by a fifth from run to run.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    peaks()
    print(f"Records: {in_new_process(bytes_an_op):,.0f} bytes an op (target 2,000)\n")
    growth()
    llama_on_meta()


if __name__ == "__main__":
    main()
