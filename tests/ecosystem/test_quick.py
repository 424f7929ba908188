"""firesteel under Trainer, accelerate and PEFT."""

import copy

import peft
import torch
from ecosystem.ecosystem_support import assert_close, assert_whole, llama, losses, trainer_of, watch

import firesteel
from firesteel import float8


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False))


def test_trainer_trains_and_saves_a_compiled_model(tmp_path):
    model = llama()
    want = losses(trainer_of(copy.deepcopy(model), tmp_path))
    trainer = trainer_of(firesteel.compile(model, backend="aot_eager"), tmp_path)
    assert_close(losses(trainer), want)
    assert_whole(at_most=2)
    trainer.save_model()
    loaded = type(model).from_pretrained(tmp_path)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert_close(loaded.state_dict(), model.state_dict())


def test_lora_in_float8_under_the_patch(tmp_path):
    def train(model, **options):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        float8.sync_on_step(model, optimizer)
        return losses(trainer_of(model, tmp_path, optimizer, **options))

    config = float8.Float8LinearConfig.from_recipe_name("delayed")
    model = with_lora(float8.convert_to_float8_training(llama(), config=config))
    want = train(copy.deepcopy(model))
    with firesteel.patch_torch():
        assert_close(train(model, torch_compile=True, torch_compile_backend="eager"), want)
    assert_whole(at_most=2)
    assert {int(value.count_nonzero()) for name, value in model.named_buffers() if "history_input" in name} == {4}


def test_generate_under_peft_runs_compiled():
    model, options = with_lora(base := llama()).eval(), dict(input_ids=torch.randint(2, 64, (2, 5)), max_new_tokens=3)
    want, seen = model.generate(**options), watch(base.model.norm)
    assert torch.equal(firesteel.compile(model, backend="eager").generate(**options), want) and seen == {True}
    assert_whole(at_most=3)
