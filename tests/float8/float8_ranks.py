"""Checks that two gloo ranks run together. Each compares a parallel run with one process, and raises if they differ.

python float8_ranks.py RANK FOLDER [CHECK...]
"""

import copy
import dataclasses
import datetime
import json
import re
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import _functional_collectives as functional_collectives
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import firesteel
from firesteel import float8, pipeline
from firesteel.float8 import float8_tensor_parallel as styles

WIDTH = 32
SIZES = (1.0, 4.0, 0.5)


def build(recipe, gather=False, bias=True, hidden=2 * WIDTH, blocks=2):
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(WIDTH, hidden, bias), nn.ReLU(), nn.Linear(hidden, WIDTH, bias)) for _ in range(blocks)
    ]
    if recipe is None:
        return nn.Sequential(*blocks)
    config = dataclasses.replace(
        float8.Float8LinearConfig.from_recipe_name(recipe), enable_fsdp_float8_all_gather=gather
    )
    return float8.convert_to_float8_training(nn.Sequential(*blocks), config=config)


def batch(size):
    return torch.randn(2, 8, WIDTH, generator=torch.Generator().manual_seed(int(size * 10))) * size


def train(model, recipe, parts_of, sizes=SIZES, weight=1.0, group=None):
    optimizer = torch.optim.SGD(model.parameters(), 0.002, foreach=False)
    for size in sizes:
        optimizer.zero_grad()
        for part in parts_of(batch(size)):
            (model(part).square().sum() * weight).backward()
        if recipe == "delayed":
            float8.sync_float8_amax_and_scale_history(model, group=group)
        optimizer.step()
        float8.precompute_float8_dynamic_scale_for_fsdp(model)
    return model


def alone(model, recipe, parts_of, **settings):
    """Train as a process would that knew of no other."""
    with mock.patch.object(dist, "is_initialized", lambda: False):
        return train(model, recipe, parts_of, **settings)


def data_parallel_reference(recipe, **shape):
    # Dynamic scales of activations belong to a rank, as to a micro-batch. Delayed ones are shared by the whole batch.
    return alone(build(recipe, **shape), recipe, (lambda x: [x]) if recipe == "delayed" else list, weight=0.5)


def my_part(x):
    return [x[dist.get_rank()]]


def assert_same(model, reference, grad_factor=1.0):
    state = {
        key: value.full_tensor() if isinstance(value, DTensor) else value for key, value in model.state_dict().items()
    }
    for key, want in reference.state_dict().items():
        if key.endswith("grad_output"):
            want = want / grad_factor if "scale" in key else want * grad_factor
        torch.testing.assert_close(state[key], want, rtol=1e-4, atol=1e-6, msg=lambda text, key=key: f"{key}: {text}")
    for buffer in (value for key, value in state.items() if "fp8" in key):
        both = [torch.empty_like(buffer) for _ in range(2)]
        dist.all_gather(both, buffer)
        assert torch.equal(*both)


class Compiler:
    """Compiles blocks, or not, and checks afterwards that they ran compiled and whole."""

    def __init__(self, enabled):
        self.enabled, self.compiled = enabled, []

    def __call__(self, model):
        if self.enabled:
            for index, block in enumerate(model):
                model[index] = firesteel.compile(block, fullgraph=True)
                self.compiled.append(model[index])
        return model

    def check(self):
        for block in self.compiled:
            assert firesteel.stats(block).compilations > 0 and not firesteel.stats(block).graph_breaks


class Collectives(TorchDispatchMode):
    """Notes each collective's name, and the dtype and bytes of its largest tensor."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in op.namespace and any(word in op.name() for word in ("gather", "reduce", "broadcast")):
            largest = max((t for t in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(t)), key=torch.numel)
            self.seen.append((op.name(), largest.dtype, largest.nbytes))
        return op(*args, **(kwargs or {}))

    def gathers(self):
        return [(dtype, size) for name, dtype, size in self.seen if "gather" in name]


def ddp(recipe, compile):
    model = nn.parallel.DistributedDataParallel(compile(build(recipe)))
    assert_same(train(model, recipe, my_part).module, data_parallel_reference(recipe), grad_factor=2)


def sharded(model):
    for block in model:
        fully_shard(block)
    return fully_shard(model)


def fsdp2(recipe, compile, gather, **shape):
    model = train(sharded(compile(build(recipe, gather, **shape))), recipe, my_part)
    assert_same(model, data_parallel_reference(recipe, **shape), grad_factor=2)


def fsdp1(recipe, compile):
    model = FullyShardedDataParallel(compile(build(recipe)), device_id=torch.device("cpu"), use_orig_params=True)
    assert_same_outputs(train(model, recipe, my_part), data_parallel_reference(recipe))


@torch.no_grad()
def assert_same_outputs(model, reference):
    torch.testing.assert_close(model(batch(1.0)), reference(batch(1.0)), rtol=1e-4, atol=1e-5)


def parallelize(model, layout):
    mesh = init_device_mesh("cpu", (2,))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    if layout != "stock":
        plan = {
            "0": styles.Float8ColwiseParallel(input_layouts=Shard(1) if layout == "sequence" else Replicate()),
            "2": styles.Float8RowwiseParallel(output_layouts=Shard(1)),
        }
    for block in model:
        parallelize_module(block, mesh, plan)
        if layout == "prepared":
            prepare = styles.PrepareFloat8ModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
            parallelize_module(block, mesh, prepare)
    return model


def my_positions(x):
    return [x.chunk(2, 1)[dist.get_rank()]]


def tensor_parallel(recipe, compile, layout, bias=True):
    model = compile(parallelize(build(recipe, bias=bias), layout))
    train(model, recipe, (lambda x: [x]) if layout == "stock" else my_positions)
    assert_same(model, alone(build(recipe, bias=bias), recipe, lambda x: [x]))


def engine_around(model, engine):
    if engine == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if engine == "fsdp1":
        settings = {"auto_wrap_policy": ModuleWrapPolicy([nn.Sequential]), "use_orig_params": True}
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **settings)
    return sharded(model)


def whole_model(recipe, engine):
    """Compiling outside the engine breaks the graph only in the engine's own code."""
    compiled = firesteel.compile(engine_around(build(recipe, gather=engine == "fsdp2", blocks=10), engine))
    settled = firesteel.stats(train(compiled, recipe, my_part, sizes=SIZES[:2]))
    stats = firesteel.stats(train(compiled, recipe, my_part, sizes=SIZES[2:]))
    assert stats.kernels and {each.id for each in stats.graph_breaks} <= {"distributed-hook"}, stats.graph_breaks
    assert stats.compilations == settled.compilations, (stats, settled)
    assert_same_outputs(compiled, data_parallel_reference(recipe, blocks=10))


def gradients_are_reduced_during_backward(inside):
    """DDP starts on a bucket before the first layer's backward has run."""
    model, events = build("delayed"), []
    wrap = partial(nn.parallel.DistributedDataParallel, bucket_cap_mb=0.004)
    compiled = firesteel.compile(model if inside else wrap(model), fullgraph=True)
    ddp = wrap(compiled) if inside else compiled

    def reduce(_, bucket):
        events.append(model[0][0].fp8_amax_grad_output.item())
        return allreduce_hook(None, bucket)

    ddp.register_comm_hook(None, reduce)
    train(ddp, "delayed", my_part, sizes=SIZES[:2])
    events.clear()
    train(ddp, "delayed", my_part, sizes=SIZES[2:])
    assert events[0] == 0 and events[-1] > 0, events
    assert firesteel.stats(compiled).kernels
    assert_same(model, data_parallel_reference("delayed"), grad_factor=2)


def llama_block(recipe):
    """Sequence-parallel feed-forward and norm of transformers' Llama, with DTensors in and out, at several lengths."""
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP, LlamaRMSNorm

    torch.manual_seed(0)
    mesh, config = init_device_mesh("cpu", (2,)), float8.Float8LinearConfig.from_recipe_name(recipe)
    mlp = LlamaMLP(LlamaConfig(hidden_size=WIDTH, intermediate_size=48))
    reference = float8.convert_to_float8_training(nn.Sequential(LlamaRMSNorm(WIDTH), mlp), config=config)
    plan = {
        "0": SequenceParallel(),
        "1": styles.PrepareFloat8ModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        "1.gate_proj": styles.Float8ColwiseParallel(),
        "1.up_proj": styles.Float8ColwiseParallel(),
        "1.down_proj": styles.Float8RowwiseParallel(output_layouts=Shard(1), use_local_output=False),
    }
    model = firesteel.compile(parallelize_module(copy.deepcopy(reference), mesh, plan), fullgraph=True)
    for length in (4, 8, 12):
        x = torch.randn(2, length, WIDTH, requires_grad=True)
        with mock.patch.object(dist, "is_initialized", lambda: False):
            want = reference(x)
            want_grads = torch.autograd.grad(want.square().sum(), [x, *reference.parameters()])
        x = distribute_tensor(x.detach(), mesh, [Shard(1)]).requires_grad_()
        got = model(x)
        got_grads = torch.autograd.grad(got.square().sum(), [x, *model.parameters()])
        assert got.placements == (Shard(1),)
        torch.testing.assert_close([t.full_tensor() for t in (got, *got_grads)], [want, *want_grads])
    assert firesteel.stats(model).kernels


def placements_and_collectives():
    def program(x, placement, mesh):
        whole = DTensor.from_local(x, mesh, [placement]).full_tensor()
        total = functional_collectives.all_reduce(x * dist.get_rank(), "sum", dist.group.WORLD)
        return whole * placement.dim, total + mesh.size(), placement == Shard(dim=1), Shard(placement.dim - 1)

    compiled, mesh = firesteel.compile(program, fullgraph=True), init_device_mesh("cpu", (2,))
    for dim in (1, 0, 1):
        x = torch.rand(2, 3) + dist.get_rank()
        got, want = compiled(x, Shard(dim), mesh), program(x, Shard(dim), mesh)
        torch.testing.assert_close(got[:2], want[:2])
        assert got[2:] == want[2:]
    assert firesteel.stats(compiled).compilations == 2


def collectives_that_write():
    def program(x, spare):
        total, every, mine, swapped = x * 2, x.new_empty(4, 3), x.new_empty(1, 3), torch.empty_like(x)
        parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
        dist.all_reduce(total[1], op=dist.ReduceOp.MAX)
        dist.all_reduce(x, dist.ReduceOp.SUM, dist.group.WORLD)
        dist.all_gather_into_tensor(every, total)
        dist.reduce_scatter_tensor(mine, total)
        dist.all_gather(parts, tensor=total)
        dist.all_to_all_single(swapped, total, [1, 1], [1, 1])
        # Rank 0 has no use for what it sends, and must still take part.
        dist.broadcast(spare if dist.get_rank() else total + 1, src=0)
        return total, every, mine, parts, swapped

    warnings.simplefilter("ignore", FutureWarning)  # Two of the names are deprecated in the newest PyTorch.
    compiled, results = firesteel.compile(program, fullgraph=True), []
    for function in (program, compiled, compiled):
        given = torch.arange(6.0).view(2, 3).sub(2) * (1 - 3 * dist.get_rank()), torch.zeros(2, 3)
        results.append((function(*given), given))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
    assert firesteel.stats(compiled).compilations == 1 and not firesteel.stats(compiled).uncompiled_calls


def sharded_llama(recipe, layers, **options):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": layers}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=51, use_cache=False, tie_word_embeddings=True, **sizes))
    if recipe:
        config = dataclasses.replace(
            float8.Float8LinearConfig.from_recipe_name(recipe), enable_fsdp_float8_all_gather=True
        )
        float8.convert_to_float8_training(model.model, config=config)
    model.model.layers[0].input_layernorm.weight.requires_grad_(False)
    for block in model.model.layers:
        fully_shard(block, **options)
    return fully_shard(model, **options)


def llama_losses(model, run, recipe):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.3, foreach=False), []
    text = torch.randint(51, (2, 12), generator=torch.Generator().manual_seed(dist.get_rank()))
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(run(text, labels=text).loss)
        losses[-1].backward()
        if recipe == "delayed":
            float8.sync_float8_amax_and_scale_history(model)
        optimizer.step()
    return torch.stack(losses).detach()


def communication(schedule):
    """A letter for each issue of a gather or a reduce-scatter (G, R), its wait (g, r), and each run of GEMMs (*)."""
    letters, waits = "", {}
    for step in schedule.steps:
        text = "\n".join(getattr(step, "lines", ()))
        if issued := re.search(r"(\w+) = operators\['_c10d_functional.(all_gather|reduce_scatter)", text):
            waits[issued[1]] = "g" if issued[2] == "all_gather" else "r"
            letters += waits[issued[1]].upper()
        elif waited := re.search(r"wait_tensor.default'\]\((\w+)", text):
            letters += waits.get(waited[1], "")
        elif getattr(getattr(step, "code", None), "name", "") == "matmul" and not letters.endswith("*"):
            letters += "*"
    return letters


def one_graph(recipe, tolerance, **options):
    """Under `fullgraph`, a sharded model follows FSDP2's losses, and gathers each block beside computation."""
    reference, model = (sharded_llama(recipe, 3, **options) for _ in range(2))
    compiled, schedules, generate = firesteel.compile(model, fullgraph=True), [], pipeline.generate
    with mock.patch.object(pipeline, "generate", lambda plan, *rest: schedules.append(plan) or generate(plan, *rest)):
        got = llama_losses(model, compiled, recipe)
    want = llama_losses(reference, reference, recipe)
    torch.testing.assert_close(got, want, rtol=tolerance, atol=0)
    assert want[-1] < 0.95 * want[0]
    stats = firesteel.stats(compiled)
    assert not stats.graph_breaks and not stats.uncompiled_calls and stats.compilations == 1 + (recipe == "delayed")
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    # The root comes first and stays. Each block is then gathered while the one before it computes, in both passes.
    forward, backward = map(communication, schedules[-2:])
    assert forward == "GgGgG*gG*g*", forward
    # The head's weight gradient, which the root's reduce-scatter takes, may be computed last.
    assert backward in ("G*gG*RgG*rRg*rRrRr", "G*gG*RgG*rRg*rR*rRr"), backward


def gathered_bytes(recipe):
    def count(model):
        with Collectives() as collectives:
            train(sharded(model), None, my_part, sizes=[1.0])
        return sum(size for _, size in collectives.gathers())

    assert count(build(recipe, True, bias=False)) * 4 == count(build(None, bias=False)) > 0


def activations_are_gathered_as_bytes():
    model = parallelize(build("tensorwise", bias=False), "sequence")
    with Collectives() as collectives:
        train(model, None, my_positions, sizes=[1.0])
    assert [dtype for dtype, _ in collectives.gathers()] == [torch.uint8] * 4


def one_amax_collective_a_step(recipe):
    model = train(sharded(build(recipe, True)), recipe, my_part, sizes=[1.0])
    with Collectives() as collectives:
        train(model, recipe, my_part, sizes=[2.0])
    assert sum("all_reduce" in name for name, _, _ in collectives.seen) == 1, collectives.seen


def precomputed_scales_never_go_stale():
    model, reference = sharded(build("tensorwise", True)), build("tensorwise")
    float8.precompute_float8_dynamic_scale_for_fsdp(model)
    with torch.no_grad():
        for parameter in [*model.parameters(), *reference.parameters()]:
            parameter.mul_(3)
        torch.testing.assert_close(model(batch(1.0)), reference(batch(1.0)))


def nan_on_one_rank():
    model = train(build("delayed"), "delayed", my_part, sizes=[1.0])
    before = copy.deepcopy(model[0][0].fp8_scale_input)
    model(batch(4.0) * (torch.nan if dist.get_rank() else 1)).sum().backward()
    float8.sync_float8_amax_and_scale_history(model)
    assert torch.equal(model[0][0].fp8_scale_input, before)


def checkpoint_resumes_on_one_rank(folder):
    model = train(sharded(build("delayed", True)), "delayed", my_part, sizes=SIZES[:2])
    dcp.save(model.state_dict(), checkpoint_id=folder / "checkpoint")
    resumed = build("delayed")
    state = resumed.state_dict()
    dcp.load(state, checkpoint_id=folder / "checkpoint", no_dist=True)
    resumed.load_state_dict(state)
    train(model, "delayed", my_part, sizes=SIZES[2:])
    # The ranks' average halves the gradients after their casts; halving the rate does the same in one process.
    for parameter in resumed.parameters():
        parameter.register_hook(lambda grad: grad / 2)
    assert_same(model, alone(resumed, "delayed", lambda x: [x], sizes=SIZES[2:]))


def under(check, recipe, compiled, **settings):
    compiler = Compiler(compiled)
    check(recipe, compiler, **settings)
    compiler.check()


def all_checks(folder=None):
    checks = {
        "activation-bytes": activations_are_gathered_as_bytes,
        "collectives-compiled": placements_and_collectives,
        "writing-collectives-compiled": collectives_that_write,
        "one-graph-delayed": partial(one_graph, "delayed", 1e-3),
        "one-graph-tensorwise": partial(one_graph, "tensorwise", 1e-3),
        "one-graph-float32": partial(one_graph, None, 1e-5),
        "one-graph-bfloat16": partial(
            one_graph, None, 1e-2, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        ),
        "overlap-inside-compiled": partial(gradients_are_reduced_during_backward, True),
        "overlap-outside-compiled": partial(gradients_are_reduced_during_backward, False),
        "stale-scales": precomputed_scales_never_go_stale,
        "nan-on-one-rank": nan_on_one_rank,
        "checkpoint": partial(checkpoint_resumes_on_one_rank, folder),
        "fsdp2-rowwise": partial(under, fsdp2, "rowwise", False, gather=False),
        "tp-rowwise": partial(under, tensor_parallel, "rowwise", False, layout="stock"),
        "tp-mxfp8": partial(under, tensor_parallel, "mxfp8", False, layout="stock"),
    }
    for recipe in ("tensorwise", "delayed"):
        checks[f"weight-bytes-{recipe}"] = partial(gathered_bytes, recipe)
        checks[f"one-collective-{recipe}"] = partial(one_amax_collective_a_step, recipe)
        for compiled in (False, True):
            variants = {
                "ddp": (ddp, {}),
                "fsdp1": (fsdp1, {}),
                "fsdp2": (fsdp2, {"gather": False}),
                "fsdp2-gather": (fsdp2, {"gather": True}),
                "fsdp2-uneven": (fsdp2, {"gather": True, "bias": False, "hidden": 33}),
                "tp": (tensor_parallel, {"layout": "stock"}),
                "tp-sequence": (tensor_parallel, {"layout": "sequence", "bias": False}),
                "tp-prepared": (tensor_parallel, {"layout": "prepared"}),
            }
            for name, (check, settings) in variants.items():
                checks[f"{name}-{recipe}-{'compiled' if compiled else 'eager'}"] = partial(
                    under, check, recipe, compiled, **settings
                )
        checks[f"llama-{recipe}-compiled"] = partial(llama_block, recipe)
        for engine in ("ddp", "fsdp1", "fsdp2"):
            checks[f"whole-{engine}-{recipe}-compiled"] = partial(whole_model, recipe, engine)
    return checks


def main(rank, folder, *names):
    warnings.filterwarnings("error", "firesteel")
    folder = Path(folder)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, world_size=2, rank=int(rank))
    checks, failures = all_checks(folder), {}
    for name in names:
        try:
            checks[name]()
            failures[name] = None
        except Exception:
            failures[name] = traceback.format_exc()
        (folder / f"rank{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
