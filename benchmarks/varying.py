"""What sizes that vary cost: `python -m benchmarks.varying [training] [decoding]`. Decoding downloads distilgpt2."""

import argparse
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import firesteel
from benchmarks.report import hardware, table

SIZES = list(itertools.product((2, 3, 4, 5), (16, 24, 40, 64, 100)))
TIMED_SIZE = (4, 256)
NEW_TOKENS = 64


def _best(steps: list[Callable[[], Any]], rounds: int) -> list[float]:
    """The least seconds that each step takes, with the steps taking turns."""
    times: list[list[float]] = [[] for _ in steps]
    for _, (step, own) in itertools.product(range(rounds), zip(steps, times)):
        start = time.perf_counter()
        step()
        own.append(time.perf_counter() - start)
    return [min(own) for own in times]


def training() -> str:
    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=512,
        intermediate_size=1536,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    static, symbolic = (firesteel.compile(model, fullgraph=True) for _ in range(2))

    def step(forward: Any, size: tuple[int, int] = TIMED_SIZE) -> None:
        ids = torch.randint(config.vocab_size, size)
        model.zero_grad()
        forward(input_ids=ids, labels=ids).loss.backward()

    for size in SIZES:
        step(symbolic, size)
    fixed, varying = _best([lambda: step(static), lambda: step(symbolic)], rounds=7)
    rows = [
        ["static", str(firesteel.stats(static).compilations), f"{fixed * 1e3:.0f} ms"],
        [f"after {len(SIZES)} other sizes", str(firesteel.stats(symbolic).compilations), f"{varying * 1e3:.0f} ms"],
    ]
    return table(["Llama training", "compilations", "step of {} x {} tokens".format(*TIMED_SIZE)], rows)


def decoding() -> str:
    name = "distilbert/distilgpt2"
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The printing press was", return_tensors="pt")
    eager, compiled = (transformers.AutoModelForCausalLM.from_pretrained(name).eval() for _ in range(2))
    compiled.forward = firesteel.compile(compiled.forward, fullgraph=True)

    def generate(model: Any) -> torch.Tensor:
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return model.generate(**prompt, **lengths, do_sample=False, pad_token_id=model.config.eos_token_id)

    if not torch.equal(generate(eager), generate(compiled)):
        raise SystemExit("the compiled model generates other tokens than eager")
    times = _best([lambda: generate(eager), lambda: generate(compiled)], rounds=2)
    counts = ["", str(firesteel.stats(compiled.forward).compilations)]
    rows = [[who, count, f"{seconds:.2f} s"] for who, count, seconds in zip(("eager", "firesteel"), counts, times)]
    return table(["distilgpt2, greedy", "compilations", f"{NEW_TOKENS} tokens"], rows)


def main() -> None:
    parts = {"training": training, "decoding": decoding}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.varying", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="training or decoding (default: both)")
    names = parser.parse_args().names or list(parts)
    if unknown := set(names) - parts.keys():
        parser.error(f"unknown benchmark {min(unknown)!r}; choose from {', '.join(parts)}")
    torch.manual_seed(0)
    print(hardware(), *(parts[name]() for name in names), sep="\n\n")


if __name__ == "__main__":
    main()
