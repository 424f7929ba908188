"""Stream a pretrained language model's answer, with its weights in float8.

python examples/chat.py "Why is the sky blue?"
python examples/chat.py                          # reads one question a line, and remembers the conversation
"""

import argparse
import resource
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import firesteel
from firesteel import float8


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", nargs="?", help="default: read questions from the standard input")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--weights", choices=["float8", "bfloat16", "float32"], default="float8")
    parser.add_argument("--tokens", type=int, default=200, help="the longest answer")
    parser.add_argument("--eager", action="store_true", help="do not compile")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")
    return arguments


class TimedStreamer(TextStreamer):
    """Prints text as it comes, and notes when each token came. The first call brings the prompt."""

    def __init__(self, tokenizer):
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times = []

    def put(self, value):
        self.times.append(time.perf_counter())
        super().put(value)


def load(name, weights):
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, dtype="auto" if weights == "float8" else weights).eval()
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {name}: {error}")
    if weights == "float8":
        float8.convert_to_float8_inference(model).float()  # The weights keep one byte; activations are float32.
    return tokenizer, model


def answer(model, tokenizer, conversation, most_tokens):
    if tokenizer.chat_template:
        prompt = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, return_tensors="pt")
    else:
        prompt = tokenizer("\n".join(turn["content"] for turn in conversation), return_tensors="pt")
    length, limit = prompt["input_ids"].shape[1], getattr(model.config, "max_position_embeddings", sys.maxsize)
    if length >= limit:
        sys.exit(f"the conversation has {length} tokens, and the model takes fewer than {limit}")
    streamer = TimedStreamer(tokenizer)
    options = dict(max_new_tokens=min(most_tokens, limit - length), pad_token_id=tokenizer.eos_token_id)
    tokens = model.generate(**prompt, **options, do_sample=False, streamer=streamer)
    return tokenizer.decode(tokens[0, length:], skip_special_tokens=True), streamer.times


def summary(model, times):
    """The rate is the median token's, since the first few of a process wait for the compiler."""
    gaps = torch.tensor(times, dtype=torch.float64).diff()
    rate = f"{1 / gaps[1:].median():.0f} tokens/s, " if len(gaps) > 1 else ""
    tensors = {tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    memory = f"weights {sum(tensors.values()) / 2**20:.0f} MiB, peak memory {peak / 2**20:.0f} MiB"
    return f"[{len(gaps)} tokens in {gaps.sum():.1f} s, the first after {gaps[0]:.2f} s; {rate}{memory}]"


def main():
    arguments = parse_arguments()
    tokenizer, model = load(arguments.model, arguments.weights)
    if not arguments.eager:
        model.forward = firesteel.compile(model.forward)
    conversation = []
    for question in filter(None, map(str.strip, sys.stdin if arguments.question is None else [arguments.question])):
        conversation.append({"role": "user", "content": question})
        text, times = answer(model, tokenizer, conversation, arguments.tokens)
        conversation.append({"role": "assistant", "content": text})
        print(summary(model, times), file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
