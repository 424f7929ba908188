"""Float8 replacements for layers that hold one weight matrix."""

from dataclasses import replace
from typing import Any, Self

from torch import Tensor, nn

from firesteel.float8.config import DelayedScalingConfig, Float8LinearConfig, adopted
from firesteel.float8.float8_tensor import Float8Tensor
from firesteel.float8.fsdp_utils import Float8GatheredWeight
from firesteel.float8.module import Float8Module, recast

DelayedScalingRecipe = DelayedScalingConfig  # Its name in float8_experimental.


class _WeightOwner(Float8Module):
    weight: Tensor
    _default_recipe = "delayed"

    @classmethod
    def from_float(
        cls,
        mod: nn.Module,
        config: Float8LinearConfig | bool | None = None,
        use_activation_hooks: bool = False,
        *,
        emulate: bool = False,
    ) -> Self:
        """A float8 layer with the parameters and hooks of `mod`, which stays as it is.

        The second argument may also be float8_experimental's `emulate`. `use_activation_hooks` changes nothing.
        """
        if type(mod).forward is not nn.Linear.forward and issubclass(cls, nn.Linear):
            raise TypeError(f"{type(mod).__name__} does not use nn.Linear's forward, which is what this would replace")
        if isinstance(config, bool):
            return cls.from_float(mod, emulate=config)
        config = config or Float8LinearConfig.from_recipe_name(cls._default_recipe)
        layer = recast(mod, cls)
        layer._adopt(replace(config, emulate=True) if emulate else config)
        return layer

    def _adopt(self, config: Float8LinearConfig) -> None:
        weight = self.weight
        self.configure(config, weight.device)
        if config.enable_fsdp_float8_all_gather:
            self.weight = nn.Parameter(Float8GatheredWeight(weight.detach()), weight.requires_grad)


class Float8Linear(_WeightOwner, nn.Linear):
    """An `nn.Linear` whose products run in float8. Given no configuration, it uses delayed scaling."""

    def __init__(
        self,
        *args: Any,
        config: Float8LinearConfig | None = None,
        delayed_scaling_recipe: DelayedScalingConfig | None = None,
        **kwargs: Any,
    ) -> None:
        nn.Linear.__init__(self, *args, **kwargs)
        config = adopted(config) or Float8LinearConfig.from_recipe_name(self._default_recipe)
        self._adopt(replace(config, delayed_scaling_config=delayed_scaling_recipe or config.delayed_scaling_config))

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        multiply = nn.functional.linear if _is_quantised(weight) else self.float8_linear
        return multiply(input, weight, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.config.describe()}"


class Float8TransposedLinear(_WeightOwner):
    """For a layer that keeps its weight as `[in_features, out_features]`, as transformers' `Conv1D` does."""

    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        return self.float8_linear(x, self.weight.t(), self.bias)

    def __repr__(self) -> str:
        inputs, outputs = self.weight.shape
        return f"{type(self).__name__}(in_features={inputs}, out_features={outputs}, recipe={self.config.describe()})"


def _is_quantised(weight: Tensor) -> bool:
    """Whether another library has replaced a weight by a wrapper of integers or bytes, with a product of its own."""
    flatten = getattr(type(weight), "__tensor_flatten__", None)
    if flatten is None or isinstance(weight, Float8Tensor):
        return False
    dtypes = [getattr(getattr(weight, name), "dtype", weight.dtype) for name in flatten(weight)[0]]
    return any(dtype.itemsize == 1 or not dtype.is_floating_point for dtype in dtypes)
