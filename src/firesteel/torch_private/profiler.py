"""Whether `torch.profiler` is recording."""

import torch

is_profiling = torch._C._autograd._profiler_enabled
