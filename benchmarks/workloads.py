"""The programs whose steps are timed. Weights and data are random, since speed does not depend on their values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import torch
from torch import func, nn
from torch.nn import functional

BATCH, TOKENS, VOCABULARY = 4, 256, 8000


@dataclass
class Program:
    """What gets compiled (`subject`), and one step of work through it or its compiled form."""

    subject: Callable
    step: Callable[[Callable], list[torch.Tensor]]


@dataclass(frozen=True)
class Workload:
    """`precision` is "float32", "bfloat16" (autocast) or "float8" (the library that goes with the compiler)."""

    build: Callable[[], Program]
    precision: str = "float32"
    inference: bool = False

    @property
    def tolerance(self) -> float:
        """The largest relative distance from eager's results at which a timing still counts."""
        return {"float32": 1e-3, "bfloat16": 5e-2, "float8": 0.15}[self.precision]

    def instantiate(self, float8: ModuleType | None) -> Program:
        torch.manual_seed(1)
        program = self.build()
        if self.precision == "float8":
            float8.convert_to_float8_training(program.subject, module_filter_fn=lambda _, name: "head" not in name)
        return program


def training(model: nn.Module, loss: Callable, autocast: bool = False) -> Program:
    def step(run: Callable) -> list[torch.Tensor]:
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            value = loss(run)
        value.backward()
        return [value.detach(), next(model.parameters()).grad]

    return Program(model, step)


def inference(model: nn.Module, predict: Callable) -> Program:
    return Program(model.eval(), torch.no_grad()(lambda run: [predict(run)]))


def mlp(autocast: bool = False) -> Program:
    model = nn.Sequential()
    for _ in range(3):
        model.extend([nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)])
    inputs, targets = torch.randn(2, 1024, 1024)
    return training(model, lambda run: functional.mse_loss(run(inputs).float(), targets), autocast)


def llama(
    autocast: bool = False, layers: int = 3, width: int = 640, tokens: int = TOKENS, trains: bool = True
) -> Program:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 128,
        use_cache=False,
    )
    text = torch.randint(VOCABULARY, (BATCH, tokens))
    if not trains:
        return inference(transformers.LlamaForCausalLM(config), lambda run: run(text).logits)
    return training(transformers.LlamaForCausalLM(config), lambda run: run(text, labels=text).loss, autocast)


def gpt2() -> Program:
    import transformers

    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    config = transformers.GPT2Config(n_layer=4, use_cache=False, **no_dropout)
    text = torch.randint(config.vocab_size, (3, 100))
    return training(transformers.GPT2LMHeadModel(config), lambda run: run(text, labels=text).loss)


def bert() -> Program:
    import transformers

    config = transformers.BertConfig(
        hidden_size=512, num_hidden_layers=4, num_attention_heads=8, intermediate_size=2048
    )
    text = torch.randint(config.vocab_size, (1, 45))
    return inference(transformers.BertModel(config), lambda run: run(text).pooler_output)


def resnet50() -> Program:
    import transformers

    images = torch.randn(2, 3, 192, 192)
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=100))
    return inference(model, lambda run: run(images).logits)


def _perceptron(*widths: int) -> nn.Sequential:
    layers = [layer for pair in zip(widths, widths[1:]) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def per_sample_gradients() -> Program:
    """The step of differentially private SGD: each sample's gradient is clipped, and then they are summed."""
    model = _perceptron(256, 256, 256, 10)
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    inputs, labels = torch.randn(128, 256), torch.randint(10, (128,))

    def loss(weights: dict, x: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(func.functional_call(model, weights, (x[None],)), label[None])

    def clipped(weights: dict, inputs: torch.Tensor, labels: torch.Tensor) -> list[torch.Tensor]:
        gradients = func.vmap(func.grad(loss), (None, 0, 0))(weights, inputs, labels).values()
        norms = sum(gradient.flatten(1).square().sum(1) for gradient in gradients).sqrt()
        factors = (1 / norms).clamp(max=1)
        return [torch.einsum("i,i...->...", factors, gradient) for gradient in gradients]

    return Program(clipped, lambda run: run(weights, inputs, labels))


class Poisson(nn.Module):
    """A physics-informed network, whose loss is the residual of Poisson's equation."""

    def __init__(self) -> None:
        super().__init__()
        self.field = _perceptron(2, 64, 64, 64, 1)

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        hessians = func.vmap(func.jacrev(func.grad(lambda point: self.field(point).sum())))(points)
        return (hessians.diagonal(dim1=1, dim2=2).sum(1) - points.prod(1).sin()).square().mean()


def laplacian() -> Program:
    """The Hessian is taken in reverse mode twice, since torch.compile raises an error on `func.hessian` here."""
    points = torch.rand(4096, 2)
    return training(Poisson(), lambda run: run(points))


class GatedNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)

    def forward(self, hidden: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        return (self.norm(hidden) * functional.gelu(gate, approximate="tanh") + hidden).square().mean()


def gated_norm() -> Program:
    """Bound by memory traffic, forward and backward."""
    hidden, gate = (torch.randn(6000, 768, requires_grad=True) for _ in range(2))

    def loss(run: Callable) -> torch.Tensor:
        hidden.grad = gate.grad = None
        return run(hidden, gate)

    return training(GatedNorm(768), loss)


def small_policy() -> Program:
    """Bound by the cost of a call."""
    observation = torch.randn(1, 12)
    model = nn.Sequential(nn.Linear(12, 48), nn.ReLU(), nn.Linear(48, 6), nn.Softmax(-1))
    return inference(model, lambda run: run(observation))


def sliding_window() -> Program:
    """Attention in which each of 2,048 tokens sees the last 256, with a penalty for distance."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    query, key, value = torch.randn(3, 1, 8, 2048, 64)
    slopes = 2.0 ** -torch.arange(1, 9)
    window = create_block_mask(lambda b, h, i, j: (j <= i) & (i - j < 256), None, None, 2048, 2048, device="cpu")

    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return flex_attention(query, key, value, lambda score, b, h, i, j: score - slopes[h] * (i - j), window)

    return Program(attend, lambda run: [run(query, key, value)])


WORKLOADS = {
    "mlp": Workload(mlp),
    "mlp_bfloat16": Workload(partial(mlp, autocast=True), "bfloat16"),
    "mlp_float8": Workload(mlp, "float8"),
    "llama": Workload(llama),
    "llama_bfloat16": Workload(partial(llama, autocast=True), "bfloat16"),
    "llama_float8": Workload(llama, "float8"),
    "gpt2": Workload(gpt2),
    "bert": Workload(bert, inference=True),
    "resnet50": Workload(resnet50, inference=True),
    "per_sample_gradients": Workload(per_sample_gradients),
    "laplacian": Workload(laplacian),
    "gated_norm": Workload(gated_norm),
    "small_policy": Workload(small_policy, inference=True),
    "sliding_window": Workload(sliding_window),
}
TYPICAL = ("mlp", "llama", "gpt2", "bert", "resnet50")  # whole models in float32, which is what most users run
