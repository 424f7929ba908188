"""`istft` for symbolic sizes. PyTorch's own fixes the number of frames and the length of the signal."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from firesteel.core.size import SYMBOLIC
from firesteel.tracing.recording.errors import GUESS
from firesteel.tracing.recording.natives import handles

if TYPE_CHECKING:
    # A circle of types only: the recorder calls the handler, and passes itself.
    from firesteel.tracing.recording.recorder import Recorder

_LEAST_ENVELOPE = 1e-11  # below which PyTorch refuses a window


@handles("istft")
def _istft(rec: "Recorder", function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> object:
    numbers = (*args[0].shape, *args[1:], *kwargs.values()) if args else ()
    signal = _overlap_add(rec, *args, **kwargs) if any(isinstance(n, SYMBOLIC) for n in numbers) else None
    return function(*args, **kwargs) if signal is None else signal


def _overlap_add(
    rec: "Recorder",
    spectrum: torch.Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: torch.Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> torch.Tensor | None:
    """Each sample gathers from the few frames that cover it. None leaves an unusual or a wrong call to PyTorch."""
    if window is None or window.is_complex() or return_complex or onesided is False or not spectrum.is_complex():
        return None
    n_fft = rec.decide(n_fft)
    hop = n_fft // 4 if hop_length is None else rec.decide(hop_length)
    width = n_fft if win_length is None else rec.decide(win_length)
    if not (0 < hop <= width <= n_fft and n_fft > 2 and window.shape == (width,) and spectrum.dim() in (2, 3)):
        return None
    count, start = spectrum.shape[-1], n_fft // 2 if center else 0
    covered = n_fft + hop * (count - 1)
    length = covered - 2 * start if length is None else length
    if spectrum.shape[-2] != n_fft // 2 + 1 or spectrum.numel() == 0 or length <= 0:
        return None

    window = F.pad(window, ((n_fft - width) // 2, (n_fft - width + 1) // 2))
    frames = torch.fft.irfft(spectrum.mT, n_fft, norm="ortho" if normalized else "backward") * window
    sample = torch.arange(length, device=window.device) + start
    frame = sample // hop - torch.arange(-(-n_fft // hop), device=window.device)[:, None]
    place = sample - frame * hop
    inside = (frame >= 0) & (frame < count) & (place < n_fft)
    frame, place = torch.where(inside, frame, 0), torch.where(inside, place, 0)
    signal = torch.where(inside, frames[..., frame, place], 0).sum(-2)
    envelope = torch.where(sample < covered, torch.where(inside, window[place].square(), 0).sum(0), 1)
    rec.check((envelope >= _LEAST_ENVELOPE).all(), GUESS)
    return (signal / envelope).contiguous()
