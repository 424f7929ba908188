"""Exports each transformers architecture that can be shrunk, and compares what PyTorch's tools make of it with eager.

python -m sweeps.exported_architectures [MODEL_TYPE ...] [--every N]
"""

import argparse
import collections
import io
import multiprocessing
import os
import tempfile
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

import firesteel

# The settings that make a model large, by their small value.
SHRUNK = {
    1: "n_group topk_group bos_token_id decoder_start_token_id",
    0: "pad_token_id",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers eos_token_id "
    "num_experts_per_tok",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_local_experts num_experts n_routed_experts",
    8: "rotary_dim",
    16: "head_dim d_kv",
    32: "moe_intermediate_size shared_expert_intermediate_size",
    64: "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size intermediate_size ffn_dim d_ff n_inner "
    "hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size image_size",
    128: "vocab_size max_position_embeddings n_positions",
}
SETTINGS = {name: value for value, names in SHRUNK.items() for name in names.split()}
TASKS = ("IMAGE_CLASSIFICATION", "CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM")
MODELS = {
    kind: (name, task)
    for task in TASKS
    for kind, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items()
    if isinstance(name, str)
}


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        return self.model(**inputs).logits


def shrink(config):
    for name, value in vars(config).copy().items():
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value)
        elif type(value) is int and name in SETTINGS:
            setattr(config, name, SETTINGS[name])
        elif type(value) is list and name.endswith("layer_types"):
            setattr(config, name, [value[0], value[-1]])
    return config


def inputs_for(task):
    if task == "IMAGE_CLASSIFICATION":
        return {"pixel_values": torch.randn(2, 3, 64, 64)}
    ids = torch.randint(3, 100, (2, 16))
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(16) < torch.tensor([[16], [11]])).long()}
    return inputs | {"decoder_input_ids": ids.flip(1)} if task == "SEQ_TO_SEQ_CAUSAL_LM" else inputs


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file).module()


def packaged(program):
    with tempfile.TemporaryDirectory() as folder:
        firesteel.package(program, path := os.path.join(folder, "model.firesteel"))
        return firesteel.load(path)


@torch.no_grad()
def attempt(kind):
    """A verdict, and its detail."""
    name, task = MODELS[kind]
    step = "left out"
    try:
        cls = getattr(transformers, name)
        config = shrink(cls.config_class())
        with torch.device("meta"):
            assert cls(config).num_parameters() < 6e6, "too large"
        torch.manual_seed(0)
        model, example, fresh = Logits(cls(config)).eval(), inputs_for(task), inputs_for(task)
        model(example)  # Some models finish building themselves in their first call.
        want = model(fresh)
        assert want.isfinite().all() and torch.equal(want, model(fresh)), "eager gives no one answer"
        step = "fails in export"
        program = firesteel.export(model, (example,))
        for form in (reloaded, torch.export.unflatten, packaged):
            step = f"fails in {form.__name__}"
            if (distance := float((form(program)(fresh) - want).norm() / want.norm())) > 1e-3:
                return "wrong", f"{form.__name__} is off by {distance:.2g}"
    except Exception as error:
        return step, f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    os.environ["HF_HUB_OFFLINE"] = "1"
    kinds, counts = arguments.kinds or sorted(MODELS)[:: arguments.every], collections.Counter()
    with multiprocessing.get_context("fork").Pool(arguments.jobs) as pool:
        for kind, (verdict, detail) in zip(kinds, pool.imap(attempt, kinds)):
            counts[verdict] += 1
            if verdict not in ("passed", "left out"):
                print(f"{kind} {verdict}: {detail}", flush=True)
    tried = counts.total() - counts["left out"]
    print(f"{counts['passed']} of {tried} passed: {dict(counts)}")
    raise SystemExit(counts["wrong"] > 0 or counts["passed"] < 0.95 * tried)


if __name__ == "__main__":
    main()
