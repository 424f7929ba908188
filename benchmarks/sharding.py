"""Peak memory of a sharded delayed-float8 Llama on one of two Gloo ranks, under FSDP2 and as one graph. Linux only.

The batch is tiny, so that nearly all of it is parameters and their gradients.
"""

import dataclasses
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from benchmarks.report import megabytes, table
from benchmarks.worker import EAGER, OURS, compile_with, peak_resident_bytes

RANKS, LAYERS, WIDTH = 2, 4, 1024
# Neither firesteel nor the C allocator keeps freed memory, so the process's size follows that of the live tensors.
_KEEP_NOTHING = {"FIRESTEEL_POOL_MB": "0", "MALLOC_MMAP_THRESHOLD_": "131072"}


def _sharded_llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    from firesteel import float8

    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_hidden_layers": LAYERS}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=512, num_attention_heads=8, use_cache=False, **sizes))
    recipe = float8.Float8LinearConfig.from_recipe_name("delayed")
    config = dataclasses.replace(recipe, enable_fsdp_float8_all_gather=True)
    float8.convert_to_float8_training(model.model, config=config)
    for block in model.model.layers:
        fully_shard(block)
    return fully_shard(model)


def _growth(compiler: str) -> tuple[int, int]:
    """How far the process grows in the forward pass of a steady step, and in all of that step."""
    from firesteel import float8

    model, text = _sharded_llama(), torch.randint(512, (1, 16))
    run = compile_with(compiler, model)
    for _ in range(3):
        model.zero_grad()
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from the present size.
        at_rest = peak_resident_bytes()
        loss = run(text, labels=text).loss
        forward = peak_resident_bytes()
        loss.backward()
        float8.sync_float8_amax_and_scale_history(model)
    return forward - at_rest, peak_resident_bytes() - at_rest


def _rank(rank: int, compiler: str, store: Path) -> tuple[int, int]:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), world_size=RANKS, rank=rank)
    try:
        return _growth(compiler)
    finally:
        dist.destroy_process_group()


def run(cache: Path) -> str:
    rows = []
    for name, compiler in (("FSDP2", EAGER), ("one graph", OURS)):
        with (
            mock.patch.dict(os.environ, _KEEP_NOTHING, FIRESTEEL_CACHE_DIR=str(cache), GLOO_SOCKET_IFNAME="lo"),
            ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as pool,
        ):
            ranks = [pool.submit(_rank, rank, compiler, cache / f"{compiler}.store") for rank in range(RANKS)]
            rows.append([name, *(megabytes(max(sizes)) for sizes in zip(*(rank.result() for rank in ranks)))])
    return table(["sharded float8 Llama", "above its shards, in the forward pass", "in the whole step"], rows)
