"""firesteel among more libraries, with generated kernels."""

import copy

import accelerate
import diffusers
import einops
import lightning
import peft
import pytest
import torch
import transformers as hf
from ecosystem.ecosystem_support import assert_close, assert_whole, llama, losses, mlp, trainer_of, watch

import firesteel
from firesteel import float8


def test_trainer_accumulates_evaluates_and_resumes(tmp_path):
    def run(model, folder, **options):
        options |= dict(gradient_accumulation_steps=2, per_device_eval_batch_size=4, save_steps=2)
        trainer = trainer_of(model, folder, **options)
        trainer.args.save_strategy = "steps"
        found = losses(trainer), trainer.evaluate()["eval_loss"]
        return found, trainer_of(model, folder, **options).train(str(folder / "checkpoint-2")).training_loss

    model = llama()
    want = run(copy.deepcopy(model), tmp_path / "eager")
    with firesteel.patch_torch():
        assert_close(run(model, tmp_path / "compiled", torch_compile=True), want)
    assert_whole(at_most=4)


@pytest.mark.parametrize("regional", [False, True])
def test_accelerate(regional):
    model, x = torch.nn.Sequential(mlp(), mlp()), torch.randn(4, 32)
    want, plugin = model(x), accelerate.utils.TorchDynamoPlugin(backend="inductor", use_regional_compilation=regional)
    with firesteel.patch_torch():
        accelerator = accelerate.Accelerator(cpu=True, dynamo_plugin=plugin)
        prepared, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    float8.sync_on_step(prepared, optimizer).remove()
    assert_close(prepared(x), want)
    assert_close(accelerator.unwrap_model(prepared, keep_torch_compile=False).state_dict(), model.state_dict())
    assert_whole(at_most=4)


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        config = float8.Float8LinearConfig.from_recipe_name("delayed")
        self.net = float8.convert_to_float8_training(mlp(), config=config)

    def training_step(self, x, index):
        self.log("loss", loss := torch.nn.functional.mse_loss(self.net(x), x))
        return loss

    def configure_optimizers(self):
        float8.sync_on_step(self, optimizer := torch.optim.SGD(self.parameters(), lr=0.1))
        return optimizer


def test_lightning_fits_and_saves_a_compiled_module(tmp_path):
    task, batches = Task(), torch.utils.data.DataLoader(list(torch.randn(3, 16, 32)), batch_size=None)
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    for each in (twin := copy.deepcopy(task), firesteel.compile(task, backend="aot_eager")):
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet)
        trainer.fit(each, batches)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert_close(Task.load_from_checkpoint(tmp_path / "last.ckpt").state_dict(), twin.state_dict())
    assert_whole(at_most=2)


@torch.no_grad()
def test_diffusers_compiles_repeated_blocks_once():
    sizes = dict(num_layers=3, num_single_layers=0, attention_head_dim=8, num_attention_heads=2, in_channels=4)
    sizes |= dict(joint_attention_dim=8, pooled_projection_dim=8, axes_dims_rope=(2, 2, 4))
    model = diffusers.FluxTransformer2DModel(**sizes).eval()
    inputs = torch.randn(1, 6, 4), torch.randn(1, 5, 8), torch.randn(1, 8), torch.ones(1)
    inputs += torch.randn(6, 3), torch.randn(5, 3)
    want = model(*inputs).sample
    with firesteel.patch_torch():
        model.compile_repeated_blocks(fullgraph=True)
    assert_close(model(*inputs).sample, want)
    assert_whole(at_most=1)


def test_beam_search_compiles_the_encoder_and_the_decoder():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    model = hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=64, d_model=16, **sizes)).eval()
    options = dict(input_ids=torch.randint(3, 64, (2, 5)), num_beams=2, min_new_tokens=4, max_new_tokens=4)
    want = model.generate(**options)
    seen = [watch(part.layernorm_embedding) for part in (model.model.encoder, model.model.decoder)]
    assert torch.equal(firesteel.compile(model).generate(**options), want) and seen == [{True}, {True}]
    assert_whole(at_most=4)


@torch.no_grad()
def test_peft_wraps_and_merges_a_compiled_model():
    model, ids = llama().eval(), torch.randint(2, 64, (2, 5))
    adapted = peft.get_peft_model(firesteel.compile(model), peft.LoraConfig(r=4, init_lora_weights=False))
    want = model(ids).logits
    assert_close(adapted(ids).logits, want)
    assert_close(adapted.merge_and_unload()(ids).logits, want)
    assert_whole(at_most=2)


def test_einops_with_a_changing_batch():
    def pool(x):
        return einops.reduce(einops.rearrange(x, "b n (h d) -> b h n d", h=2).sin(), "b h n d -> b (h d)", "mean")

    compiled = firesteel.compile(pool)
    for batch in range(2, 8):
        x = torch.randn(batch, 5, 8)
        assert_close(compiled(x), pool(x))
    assert_whole(at_most=3)
