"""Fine-tune a pretrained Hugging Face language model on a text file, with its body in float8.

    python examples/finetune.py --text book.txt --recipe delayed
    torchrun --nproc-per-node 2 examples/finetune.py --text book.txt --recipe delayed

Under torchrun the model is sharded by FSDP2, and weights with one scale are all-gathered as float8.
"""

import argparse
import dataclasses
import json
import os
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import firesteel
from firesteel import float8

RECIPES = ["float32", *(name.value for name in float8.Float8LinearRecipeName), "static"]
HELD_OUT_TOKENS = 2048
EVALUATION_BATCH = 8


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--text", type=Path, help="a text file (default: Python's language reference)")
    parser.add_argument("--encoding", default="utf-8-sig", help="the file's, such as latin-1 (default: UTF-8)")
    parser.add_argument("--recipe", choices=RECIPES, default="tensorwise")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=2, help="sequences per step, on each rank")
    parser.add_argument("--length", type=int, default=64, help="tokens per sequence")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--freeze-embeddings", action="store_true", help="train only the body, which is quicker")
    parser.add_argument("--eager", action="store_true", help="do not compile")
    parser.add_argument("--results", type=Path, help="append the losses and the step time to this file, as JSON")
    return parser.parse_args()


def float8_config(recipe):
    if recipe != "static":
        return float8.Float8LinearConfig.from_recipe_name(recipe)
    # These suit GPT-2. `float8.diagnose` shows whether scales clip or flush another model's values.
    scales = {"input": 2.0, "weight": 16.0, "grad_output": 2.0**15}
    casts = {role: float8.CastConfig(float8.ScalingType.STATIC, static_scale=scale) for role, scale in scales.items()}
    return float8.Float8LinearConfig(**{f"cast_config_{role}": cast for role, cast in casts.items()})


def read_text(path, encoding):
    try:
        return path.read_text(encoding)
    except OSError as error:
        raise SystemExit(f"cannot read {path}: {error.strerror}") from None
    except (UnicodeError, LookupError) as error:
        raise SystemExit(f"cannot read {path}: {error}. Give its encoding, as in --encoding latin-1") from None


def load_sequences(arguments):
    """The text as rows of tokens, shuffled: those to train on, and those held out."""
    text = read_text(arguments.text, arguments.encoding) if arguments.text else "\n".join(topics.values())
    # Python's reference repeats whole sections, which would put held-out text among the training text.
    text = "\n\n".join(dict.fromkeys(text.split("\n\n")))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids)
    count, held_out = len(tokens) // arguments.length, -(-HELD_OUT_TOKENS // arguments.length)
    if count < 2 * held_out:
        raise SystemExit(f"the text has {len(tokens)} tokens, and {2 * held_out * arguments.length} are needed")
    rows = tokens[: count * arguments.length].view(count, -1)[torch.randperm(count)]
    return rows[held_out:], rows[:held_out]


def build_model(arguments, device):
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, use_cache=False).to(device)
    model.get_input_embeddings().requires_grad_(not arguments.freeze_embeddings)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0  # So that runs differ only by their recipe.
    if arguments.recipe != "float32":
        config = float8_config(arguments.recipe)
        if dist.is_initialized() and arguments.recipe in ("tensorwise", "delayed", "static"):
            config = dataclasses.replace(config, enable_fsdp_float8_all_gather=True)
        float8.convert_to_float8_training(model, config=config, module_filter_fn=float8.recommended_filter(model))
    if dist.is_initialized():
        from torch.distributed.fsdp import fully_shard

        blocks = max((module for module in model.modules() if isinstance(module, torch.nn.ModuleList)), key=len)
        for index, block in enumerate(blocks):
            blocks[index] = fully_shard(firesteel.compile(block, disable=arguments.eager))
        return fully_shard(model)
    return model if arguments.eager else firesteel.compile(model)


@torch.no_grad()
def evaluate(model, rows):
    model.eval()
    losses = [model(input_ids=part, labels=part).loss.item() * len(part) for part in rows.split(EVALUATION_BATCH)]
    model.train()
    return sum(losses) / len(rows)


def main():
    arguments = parse_arguments()
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if torch.cuda.is_available() else "cpu"
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        dist.init_process_group("gloo" if device == "cpu" else "nccl")
    torch.manual_seed(0)
    training, held_out = (rows.to(device) for rows in load_sequences(arguments))
    model = build_model(arguments, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.learning_rate, fused=ranks == 1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, arguments.steps)

    curve, seconds, cpu_seconds = {0: evaluate(model, held_out)}, [], []
    for step in range(1, arguments.steps + 1):
        first = ((step - 1) * ranks + rank) * arguments.batch
        batch = training[torch.arange(first, first + arguments.batch) % len(training)]
        start, cpu_start = time.perf_counter(), time.process_time()
        model(input_ids=batch, labels=batch).loss.backward()
        if arguments.recipe == "delayed":
            float8.sync_float8_amax_and_scale_history(model)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        float8.precompute_float8_dynamic_scale_for_fsdp(model)
        seconds.append(time.perf_counter() - start)
        cpu_seconds.append(time.process_time() - cpu_start)
        if step % 50 == 0 or step == arguments.steps:
            curve[step] = evaluate(model, held_out)
            if rank == 0:
                print(
                    f"{arguments.recipe}, step {step}: held-out loss {curve[step]:.4f}, from {curve[0]:.4f}", flush=True
                )

    if arguments.results and rank == 0:
        result = {"recipe": arguments.recipe, "compiled": not arguments.eager, "held_out_loss": curve}
        result |= {"step_seconds": statistics.median(seconds), "step_cpu_seconds": statistics.median(cpu_seconds)}
        with arguments.results.open("a") as file:
            print(json.dumps(result), file=file)
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
