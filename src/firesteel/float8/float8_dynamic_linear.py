"""float8_experimental's name for a layer with dynamic scaling."""

from firesteel.float8.float8_linear import Float8Linear


class Float8DynamicLinear(Float8Linear):
    """A `Float8Linear` that, given no configuration, uses dynamic tensorwise scaling."""

    _default_recipe = "tensorwise"
