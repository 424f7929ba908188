"""Tiny models with random weights, so that nothing is downloaded."""

import torch
import transformers as hf

import firesteel


def llama():
    sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, pad_token_id=0, eos_token_id=None))


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.GELU(), torch.nn.Linear(32, 32))


def trainer_of(model, folder, optimizer=None, **options):
    ids = torch.randint(2, 64, (8, 8), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row} for row in ids]
    settings = dict(max_steps=3, per_device_train_batch_size=2, learning_rate=1e-2, logging_steps=1, use_cpu=True)
    settings |= dict(save_strategy="no", report_to=[], disable_tqdm=True, **options)
    arguments = hf.TrainingArguments(str(folder), **settings)
    return hf.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows, optimizers=(optimizer, None))


def losses(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def watch(module):
    """A set that gains True when the module runs compiled, and False when it does not."""
    seen = set()
    module.register_forward_hook(lambda *_: seen.add(torch.compiler.is_compiling()))
    return seen


def assert_whole(at_most):
    stats = firesteel.stats()
    assert 1 <= stats.compilations <= at_most and not stats.graph_breaks and not stats.uncompiled_calls, stats


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
