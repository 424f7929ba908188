"""Packages of language models: one-byte weights, mapped from the file, and a decoder's cache."""

import copy
import zipfile
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import firesteel
from firesteel import float8
from firesteel.artifact import archive


class Decoder(nn.Module):
    """One step of decoding, with the cache in buffers."""

    def __init__(self, model, length):
        super().__init__()
        self.model, self.cache = model, transformers.StaticCache(config=model.config, max_cache_len=length)
        model(torch.zeros(1, 1, dtype=torch.int64), cache=self.cache)
        self.cache.reset()
        for number, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{name}{number}", getattr(layer, name))

    def forward(self, token):
        return self.model(token, cache=self.cache).logits


class Counting(nn.Linear):
    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


@torch.no_grad()
def test_a_float8_decoder_with_its_cache(tmp_path):
    sizes = dict(vocab_size=2048, hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, tie_word_embeddings=True)).eval()
    decoder, tokens = Decoder(float8.convert_to_float8_inference(model), 8), torch.randint(2048, (5, 1, 1))
    firesteel.package(firesteel.export(decoder, (tokens[0],)), path := tmp_path / "decoder.firesteel")
    stored = sum(each.file_size for each in zipfile.ZipFile(path).infolist() if each.filename.startswith("data/"))
    assert stored < 1.1 * sum(each.numel() for each in model.parameters())
    step = firesteel.load(path)
    for token in tokens:
        torch.testing.assert_close(step(token), decoder(token))


@torch.no_grad()
def test_weights_are_mapped_checked_and_never_written_back(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_SMALLEST_MAPPED", 0)
    model, x, path = Counting(64, 48), torch.randn(1, 64), tmp_path / "mapped.firesteel"
    model.register_buffer("calls", torch.zeros(()))
    firesteel.package(firesteel.export(model, (x,)), path)
    saved, run, twin = path.read_bytes(), firesteel.load(path), copy.deepcopy(model)
    for _ in range(2):
        torch.testing.assert_close(run(x), twin(x))
    assert path.read_bytes() == saved
    if (maps := Path("/proc/self/maps")).exists():
        assert str(path) in maps.read_text()
    firesteel.package(firesteel.export(nn.Tanh(), (x,)), path)  # This replaces the file that `run` has mapped.
    torch.testing.assert_close(run(x), twin(x))
    damaged = bytearray(saved)
    damaged[saved.index(model.weight[7].numpy().tobytes())] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(ValueError, match="is damaged: data/.* has the wrong checksum"):
        firesteel.load(path)
