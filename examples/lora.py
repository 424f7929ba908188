"""LoRA fine-tuning under transformers' Trainer, with the frozen layers' products in float8.

python examples/lora.py --steps 100
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pydoc_data.topics import topics

import peft
import torch
import transformers as hf
from speed import show

import firesteel
from firesteel import float8

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=10)
arguments = parser.parse_args()
if arguments.steps < 4:
    parser.error("--steps must be at least 4, since the first two compile")

tokenizer = hf.AutoTokenizer.from_pretrained(arguments.model)
tokens = tokenizer("\n".join(topics.values()), return_tensors="pt", verbose=False).input_ids[0]  # Python's reference
rows = [{"input_ids": row, "labels": row} for row in tokens.split(64)[:-1]]


class Clock(hf.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_train_begin(self, *args, **kwargs):
        self.times.append(time.perf_counter())

    on_step_end = on_train_begin


def train(compiled):
    """Returns the time of each step."""
    hf.set_seed(0)
    model = hf.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, use_cache=False)
    config = float8.Float8LinearConfig.from_recipe_name("delayed")
    float8.convert_to_float8_training(model, config=config, module_filter_fn=float8.recommended_filter(model))
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=8))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    float8.sync_on_step(model, optimizer)

    with tempfile.TemporaryDirectory() as folder:
        settings = dict(max_steps=arguments.steps, per_device_train_batch_size=2, torch_compile=compiled)
        settings = hf.TrainingArguments(folder, save_strategy="no", report_to=[], disable_tqdm=True, **settings)
        trainer = hf.Trainer(model, settings, train_dataset=rows, optimizers=(optimizer, None))
        trainer.remove_callback(hf.PrinterCallback)
        trainer.add_callback(clock := Clock())
        print(f"{'firesteel' if compiled else 'eager'}: mean loss {trainer.train().training_loss:.3f}")
    return [after - before for before, after in itertools.pairwise(clock.times)]


firesteel.patch_torch()
eager, compiled = train(compiled=False), train(compiled=True)
show(statistics.median(eager[2:]), statistics.median(compiled[2:]), first=compiled[0])
