"""Pretrained models through transformers' own `generate`, and what float8 weights do to perplexity. Both download."""

import copy
import math
import time
from collections.abc import Callable, Iterable
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import firesteel
from benchmarks.report import megabytes, table
from firesteel import float8

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
MODELS = {
    "SmolLM2-135M": (transformers.AutoModelForCausalLM, SMOL),
    "GPT-2": (transformers.AutoModelForCausalLM, GPT2),
    "T5-small": (transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small"),
    "Whisper-tiny": (transformers.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny"),
}
NEW_TOKENS, ROUNDS = 64, 3
WINDOW, WINDOWS = 512, 4


def _text() -> str:
    """Prose from Python's language reference, with its line breaks and indentation taken out."""
    return " ".join(topics["types"].split())


class _Clock(transformers.StoppingCriteria):
    """Notes when each token is done."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, tokens: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        self.times.append(time.perf_counter())
        return torch.zeros(len(tokens), dtype=torch.bool)


def _generator(model: Any, name: str) -> Callable[[], tuple[torch.Tensor, float]]:
    """A function that gives the tokens, and the rate of those after the first."""
    if model.main_input_name == "input_ids":
        prompt = dict(transformers.AutoTokenizer.from_pretrained(name)(_text()[:150], return_tensors="pt"))
    else:  # Three seconds of a tone.
        sound = torch.arange(48000).mul(0.17).sin().numpy()
        features = transformers.AutoFeatureExtractor.from_pretrained(name)
        prompt = dict(features(sound, sampling_rate=16000, return_tensors="pt"), language="en")

    def generate() -> tuple[torch.Tensor, float]:
        clock, lengths = _Clock(), dict(min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
        criteria = transformers.StoppingCriteriaList([clock])
        tokens = model.generate(**prompt, **lengths, do_sample=False, stopping_criteria=criteria)
        return tokens, (NEW_TOKENS - 1) / (clock.times[NEW_TOKENS - 1] - clock.times[0])

    return generate


def speed(titles: Iterable[str] = MODELS) -> str:
    transformers.logging.set_verbosity_error()
    rows = []
    for title in titles:
        kind, name = MODELS[title]
        eager = kind.from_pretrained(name, dtype=torch.float32).eval()
        narrow = float8.convert_to_float8_inference(copy.deepcopy(eager))
        models = eager, firesteel.compile(copy.deepcopy(eager)), firesteel.compile(narrow)
        generators = [_generator(model, name) for model in models]
        want, got, _ = (generate()[0] for generate in generators)
        if not torch.equal(want, got):
            raise SystemExit(f"compiled {title} generates other tokens than eager")
        base, *rates = map(max, zip(*([generate()[1] for generate in generators] for _ in range(ROUNDS))))
        rows.append([title, f"{base:.0f}", *(f"{rate:.0f} ({rate / base:.1f}x)" for rate in rates)])
    return table(["tokens a second", "eager float32", "compiled float32", "compiled float8"], rows)


@torch.no_grad()
def perplexity() -> str:
    transformers.logging.set_verbosity_error()
    rows = []
    for title, name in (("SmolLM2-135M", SMOL), ("GPT-2", GPT2)):
        tokens = transformers.AutoTokenizer.from_pretrained(name)(_text(), return_tensors="pt").input_ids
        windows = tokens[0, : WINDOW * WINDOWS].view(WINDOWS, 1, WINDOW)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        (wide, wide_bytes), (narrow, narrow_bytes) = (
            _score(convert(model), windows) for convert in (torch.nn.Module.eval, float8.convert_to_float8_inference)
        )
        sizes = megabytes(wide_bytes), f"{megabytes(narrow_bytes)} ({narrow_bytes / wide_bytes:.2f})"
        rows.append([title, f"{wide:.2f}", f"{narrow:.2f} ({narrow / wide - 1:+.1%})", *sizes])
    return table(["model", "perplexity, float32", "float8", "weights, float32", "float8"], rows)


def _score(model: Any, windows: torch.Tensor) -> tuple[float, int]:
    """Perplexity, and the bytes of the weights."""
    losses = [model(window, labels=window, use_cache=False).loss.item() for window in windows]
    tensors = {tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}
    return math.exp(sum(losses) / len(losses)), sum(tensors.values())
