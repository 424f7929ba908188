"""The demo's model, and its two training runs."""

import copy
import statistics
import sys
import textwrap
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import firesteel
from firesteel import float8

WIDTH, HEADS, LAYERS, BATCH = 256, 4, 2, 16
PEAK_RATE = 3e-3
COMPILING_STEPS = 2  # Delayed scaling measures its scales in the first step, and uses stored ones from the second.


class DecoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.feed_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.feed_norm(x))))


class ByteTransformer(nn.Module):
    def __init__(self, context: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.randn(context, WIDTH) * 0.1)
        self.blocks = nn.Sequential(*(DecoderLayer() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)
        nn.init.normal_(self.embedding.weight, std=0.1)

    def logits(self, text: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.embedding(text) + self.positions[: text.shape[1]])))

    def forward(self, text: Tensor, next_bytes: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(text).flatten(0, 1), next_bytes.flatten())


class TrainingRun:
    """One model in training, with the loss and the time of each step."""

    def __init__(self, name: str, model: nn.Module, steps: int, is_float8: bool) -> None:
        self.name, self.model, self.is_float8 = name, model, is_float8
        self.call = firesteel.compile(model, fullgraph=True) if is_float8 else model
        self.optimizer = torch.optim.AdamW(model.parameters(), PEAK_RATE, betas=(0.9, 0.95), fused=True)
        warmup = steps // 10 + 1
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min((step + 1) / warmup, 1.1 - step / steps, 1.0)
        )
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, text: Tensor, next_bytes: Tensor) -> None:
        start = time.perf_counter()
        loss = self.call(text, next_bytes)
        loss.backward()
        if self.is_float8:
            float8.sync_float8_amax_and_scale_history(self.model)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()
        self.seconds.append(time.perf_counter() - start)
        self.losses.append(loss.item())

    def recent_loss(self) -> float:
        return statistics.fmean(self.losses[-min(10, len(self.losses) // 4 + 1) :])

    def step_seconds(self) -> float | None:
        return statistics.median(self.seconds[COMPILING_STEPS:]) if len(self.seconds) > COMPILING_STEPS else None


def train_and_show(text: bytes, context: int, steps: int) -> None:
    torch.manual_seed(0)
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    plain = ByteTransformer(context)
    model = copy.deepcopy(plain)
    config = float8.Float8LinearConfig.from_recipe_name("delayed")
    float8.convert_to_float8_training(model, config=config, module_filter_fn=float8.recommended_filter(model))
    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(f"Training a transformer of {parameters / 1e6:.1f}M parameters on {len(text):,} bytes of text.", flush=True)

    # The runs take turns on the same batches, so that a busy machine slows both alike.
    ours = TrainingRun("float8, compiled", model, steps, is_float8=True)
    baseline = TrainingRun("float32, uncompiled", plain, steps, is_float8=False)
    with tqdm(range(steps), unit="step", mininterval=0.1 if sys.stderr.isatty() else 10) as progress:
        for _ in progress:
            rows = data[torch.randint(len(data) - context, (BATCH, 1)) + torch.arange(context + 1)].long()
            for run in (ours, baseline):
                run.step(rows[:, :-1].contiguous(), rows[:, 1:].contiguous())
            progress.set_postfix_str(f"loss {ours.recent_loss():.3f} (float32 {baseline.recent_loss():.3f})", False)

    print(f"\n{'':20}  first loss  last loss  tokens/s")
    for run in (ours, baseline):
        seconds = run.step_seconds()
        speed = f"{BATCH * context / seconds:,.0f}" if seconds else "-"
        print(f"{run.name:20}  {run.losses[0]:10.3f}  {run.recent_loss():9.3f}  {speed:>8}")
    first_steps = ours.seconds[:COMPILING_STEPS]
    compiling = sum(first_steps) - len(first_steps) * (ours.step_seconds() or 0)
    stats = firesteel.stats(ours.call)
    counts = f"{stats.compilations} compilations, {len(stats.graph_breaks)} graph breaks"
    print(f"\nCompile time: {compiling:.1f} s for {counts}.")
    print(f"\nA sample from the float8 model:\n\n{textwrap.indent(sample(model, data[:16].tolist(), context), '    ')}")


@torch.no_grad()
def sample(model: ByteTransformer, prompt: list[int], context: int, length: int = 200) -> str:
    text = list(prompt)
    for _ in range(length):
        logits = model.logits(torch.tensor([text[-context:]]))[0, -1]
        text.append(int(torch.multinomial((logits / 0.7).softmax(0), 1)))
    # A model can emit any byte, and a terminal would obey the control characters.
    decoded = bytes(text).decode(errors="replace")
    printable = "".join(letter if letter.isprintable() or letter == "\n" else " " for letter in decoded)
    encoding = sys.stdout.encoding or "utf-8"
    return printable.encode(encoding, errors="replace").decode(encoding)
