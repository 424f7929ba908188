"""Finding the layers of a model that can run in float8, and replacing them."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from firesteel.float8.attention import Float8MultiheadAttention
from firesteel.float8.config import Float8LinearConfig, adopted
from firesteel.float8.experts import Float8Experts, has_stacked_experts, why_experts_are_unsupported
from firesteel.float8.float8_linear import Float8Linear, Float8TransposedLinear
from firesteel.float8.module import Float8Module
from firesteel.torch_private.float8 import children_of, exempt_from_ddp

Converter = Callable[[Any, Float8LinearConfig], nn.Module]
Filter = Callable[[nn.Module, str], bool]

_CONVERTED = (Float8Module, Float8MultiheadAttention, Float8Experts)
CONV1D = "transformers.pytorch_utils.Conv1D"
_KINDS: dict[type | str, Converter] = {
    nn.Linear: Float8Linear.from_float,
    nn.MultiheadAttention: Float8MultiheadAttention.from_float,
    CONV1D: Float8TransposedLinear.from_float,
}


def register_layer_kind(kind: type[nn.Module] | str, convert: Converter) -> None:
    """Teach conversion a kind of layer: a class, or its dotted name. `convert(layer, config)` returns the replacement.

    It also applies to subclasses, unless they have a `forward` of their own.
    """
    if not isinstance(kind, str) and not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise TypeError(f"a layer kind is a subclass of nn.Module, or the dotted name of one, not {kind!r}")
    _KINDS[kind] = convert


@dataclass(frozen=True)
class Decision:
    name: str
    layer: nn.Module
    convert: Converter
    skipped_because: str | None


class ConversionReport:
    """What conversion does with each layer that it recognises. Print it, or read `converted` and `skipped`."""

    def __init__(self, decisions: list[Decision]) -> None:
        self._rows = [(d.name or "(model)", type(d.layer).__name__, d.skipped_because or "") for d in decisions]
        self.converted = [each.name for each in decisions if each.skipped_because is None]
        self.skipped = {each.name: each.skipped_because for each in decisions if each.skipped_because is not None}

    def __repr__(self) -> str:
        name_width, kind_width = (max((len(row[i]) for row in self._rows), default=0) for i in (0, 1))
        lines = [
            f"{name:{name_width}}  {kind:{kind_width}}  {f'skipped: {reason}' if reason else 'float8'}"
            for name, kind, reason in self._rows
        ]
        return "\n".join([*lines, f"{len(self.converted)} in float8, {len(self.skipped)} skipped"])


def conversion_report(module: nn.Module, *, module_filter_fn: Filter | None = None) -> ConversionReport:
    """Which layers are, or would be, in float8 after conversion, and why the others are not. It changes nothing."""
    return ConversionReport(_decide(module, module_filter_fn))


def convert_to_float8_training(
    module: nn.Module,
    *,
    module_filter_fn: Filter | None = None,
    config: Float8LinearConfig | None = None,
    verbose: bool = False,
) -> nn.Module:
    """Replace a model's layers, in place, by float8 ones with the same parameters and hooks, and return the model.

    `module_filter_fn(layer, name)` says whether to convert a layer. If `module` is itself such a layer, it is left
    alone and its replacement is returned. `verbose` prints what was converted, what was skipped, and why.
    """
    return convert(module, module_filter_fn, Float8LinearConfig() if config is None else config, verbose)


def convert(
    model: nn.Module,
    keep: Filter | None,
    config: Float8LinearConfig,
    verbose: bool = False,
    linear_class: type[Float8Linear] = Float8Linear,
) -> nn.Module:
    if not isinstance(config := adopted(config), Float8LinearConfig):
        raise TypeError(f"config must be a Float8LinearConfig, not {config!r}: see Float8LinearConfig.from_recipe_name")
    decisions = _decide(model, keep)
    owners = Counter(id(parameter) for layer in model.modules() for parameter in layer.parameters(recurse=False))
    # Every replacement is built before any is installed, so that an error leaves the model as it was.
    replacements: dict[nn.Module, nn.Module] = {}
    chosen = [each for each in decisions if each.skipped_because is None and not isinstance(each.layer, _CONVERTED)]
    for each in chosen:
        if each.layer not in replacements:
            # Gathering in float8 takes a new parameter, which would untie a shared one.
            tied = any(owners[id(parameter)] > 1 for parameter in each.layer.parameters())
            build = linear_class.from_float if each.convert is _KINDS[nn.Linear] else each.convert
            layer = build(each.layer, replace(config, enable_fsdp_float8_all_gather=False) if tied else config)
            replacements[each.layer] = _with_hook_tables_of(each.layer, layer)
    for each in chosen:
        if each.name:
            parent, _, attribute = each.name.rpartition(".")
            model.get_submodule(parent).register_module(attribute, replacements[each.layer])
    model = replacements.get(model, model)
    _adapt_surroundings(model)
    if verbose:
        print(ConversionReport(decisions))
    return model


def _with_hook_tables_of(original: nn.Module, replacement: nn.Module) -> nn.Module:
    """Share the tables themselves, so that the handles which the user holds still remove their hooks."""
    for name in vars(nn.Module()):
        if "hook" in name and vars(original)[name] and vars(replacement)[name] in (vars(original)[name], {}, None):
            vars(replacement)[name] = vars(original)[name]
    return replacement


def _adapt_surroundings(model: nn.Module) -> None:
    for layer in model.modules():
        # In evaluation these take a fused path, which reads their children's weights instead of calling them.
        is_fused = isinstance(layer, nn.TransformerEncoderLayer | nn.TransformerEncoder)
        if is_fused and any(isinstance(child, _CONVERTED) for child in layer.modules()):
            setattr(layer, "use_nested_tensor" if hasattr(layer, "layers") else "activation_relu_or_gelu", False)
    # Sync keeps the ranks' scales equal. A broadcast would add a collective, and overwrite amaxes not yet synced.
    scales = [
        f"{name}.{buffer}".lstrip(".")
        for name, layer in model.named_modules()
        if isinstance(layer, Float8Module) and layer._plan.delayed_roles
        for buffer in layer.scale_buffers()
    ]
    if scales:
        exempt_from_ddp(model, scales)


def _decide(layer: nn.Module, keep: Filter | None, name: str = "") -> list[Decision]:
    kind = _kind_of(layer)
    if kind is not None:
        convert, obstacle = kind
        if isinstance(layer, _CONVERTED):
            return [Decision(name, layer, convert, None)]
        if obstacle is None and keep is not None:
            obstacle = _objection_of(keep, layer, name)
        decisions = [Decision(name, layer, convert, obstacle)]
        if obstacle is None or isinstance(layer, nn.MultiheadAttention):  # It never calls its `out_proj`.
            return decisions
    else:
        decisions = []
    for attribute, child in children_of(layer).items():
        if child is not None:
            decisions += _decide(child, keep, f"{name}.{attribute}" if name else attribute)
    return decisions


def _kind_of(layer: nn.Module) -> tuple[Converter, str | None] | None:
    """How to convert a layer, and what stands in the way; None if it is of no known kind."""
    for cls in type(layer).__mro__:
        convert = _KINDS.get(cls) or _KINDS.get(f"{cls.__module__}.{cls.__qualname__}")
        if convert is not None:
            return convert, _obstacle(layer, cls)
    if has_stacked_experts(layer):
        return Float8Experts.from_float, _obstacle(layer, type(layer)) or why_experts_are_unsupported(layer)
    return None


def _obstacle(layer: nn.Module, kind: type[nn.Module]) -> str | None:
    if type(layer).forward is not kind.forward or "forward" in vars(layer):
        return "it has a forward of its own"
    if nn.utils.parametrize.is_parametrized(layer) or "weight" in vars(layer):
        return "its weight is computed, not a parameter"
    for parameter in layer.parameters():
        if nn.parameter.is_lazy(parameter):
            return "its weight is not initialised yet"
        if not parameter.is_floating_point() or parameter.element_size() < 2:
            return f"its weight is {parameter.dtype}"
    return None


def _objection_of(keep: Filter, layer: nn.Module, name: str) -> str | None:
    if isinstance(keep, _RecommendedFilter):
        return keep.objection(layer, name)
    return None if keep(layer, name) else "the filter left it out"


class _RecommendedFilter:
    def __init__(self, model: nn.Module, min_features: int, skip: Iterable[str]) -> None:
        self.min_features = min_features
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        self.embeddings = {id(layer.weight) for layer in model.modules() if isinstance(layer, nn.Embedding)}
        self.head = _output_head(model)

    def __call__(self, layer: nn.Module, name: str) -> bool:
        return self.objection(layer, name) is None

    def objection(self, layer: nn.Module, name: str) -> str | None:
        if layer is self.head or any(id(parameter) in self.embeddings for parameter in layer.parameters()):
            return "it is the output head"
        matrices = [parameter for key, parameter in layer.named_parameters() if "bias" not in key]
        narrowest = min((min(matrix.shape[-2:]) for matrix in matrices if matrix.dim() > 1), default=self.min_features)
        if narrowest < self.min_features:
            return f"it is too small to gain ({narrowest} features, under {self.min_features})"
        return next((f"its name contains {part!r}" for part in self.skip if part in name), None)


def _output_head(model: nn.Module) -> nn.Module | None:
    """What the model calls its output embeddings; else its last linear layer, unless that is in a repeated block."""
    declared = getattr(model, "get_output_embeddings", lambda: None)()
    last = next((each for each in reversed(_decide(model, None)) if isinstance(each.layer, nn.Linear)), None)
    if declared is not None or last is None:
        return declared
    parent = model.get_submodule(last.name.rpartition(".")[0])
    repeats = sum(type(layer) is type(parent) for layer in model.modules())
    return last.layer if parent is model or repeats == 1 else None


def recommended_filter(model: nn.Module, *, min_features: int = 256, skip: Iterable[str] = ()) -> Filter:
    """A `module_filter_fn` that leaves out the output head, layers with fewer than `min_features` inputs or outputs,
    and layers whose names contain one of `skip`."""
    return _RecommendedFilter(model, min_features, skip)
