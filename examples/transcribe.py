"""Whisper transcription. `generate` runs as it is, and the encoder and decoder that it calls run compiled.

python examples/transcribe.py recording.wav
"""

import argparse
import wave
from pathlib import Path

import numpy as np
from speed import compare
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import firesteel

RATE, WINDOW_SECONDS = 16_000, 30


def read_wav(path):
    """One channel at Whisper's rate."""
    try:
        with wave.open(str(path)) as file:
            channels, width, rate = file.getparams()[:3]
            data = file.readframes(file.getnframes())
    except (OSError, EOFError, wave.Error) as error:
        raise SystemExit(f"cannot read {path} as a PCM WAV file: {str(error) or 'it is cut short'}") from None
    frames = len(data) // (channels * width)
    if width != 2 or frames * RATE < rate or not rate:
        raise SystemExit(f"{path} has {frames} samples of {8 * width} bits: save it with 16 bits, and some sound")
    sound = np.frombuffer(data, "<i2", frames * channels).reshape(frames, channels).mean(1) / 2**15
    return np.fft.irfft(np.fft.rfft(sound), max(2, frames * RATE // rate)) * RATE / rate


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("wav", nargs="?", default=Path(__file__).with_name("speech.wav"), help="16-bit, at any rate")
parser.add_argument("--model", default="openai/whisper-tiny")
parser.add_argument("--language", default="en")
arguments = parser.parse_args()

sound, window = read_wav(arguments.wav), RATE * WINDOW_SECONDS
processor = WhisperProcessor.from_pretrained(arguments.model)
model = WhisperForConditionalGeneration.from_pretrained(arguments.model)
parts = np.split(sound, range(window, len(sound), window))
features = processor(parts, sampling_rate=RATE, return_tensors="pt").input_features


def transcribe(model):
    tokens = [model.generate(part, language=arguments.language)[0] for part in features.split(1)]
    return "".join(processor.batch_decode(tokens, skip_special_tokens=True)).strip()


compiled = firesteel.compile(model, options={"freeze": True})
want, got = compare(lambda: transcribe(model), lambda: transcribe(compiled), rounds=3)
print(got, "(the same as eager's)" if got == want else f"(eager has: {want})")
