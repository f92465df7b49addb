"""The one ordered merge: defaults, then the stored run, then config files, then flags."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kfac_train.settings.options import option_types

Values = dict[str, Any]
Layer = Mapping[str, Any]


def resolve(
    options_class: type, defaults: Callable[[Values], Sequence[Layer]], stored: Layer, given: Layer
) -> Values:
    """Merge all the layers. `given` holds the config files with the flags merged over them.

    Defaults depend on choices such as the optimizer, so `defaults` is called with those choices.
    """
    chosen = merge(options_class, stored, given)
    return merge(options_class, *defaults(chosen), chosen)


def merge(options_class: type, *layers: Layer) -> Values:
    """Each layer replaces the earlier values that it names, and drops those that it contradicts."""
    merged: Values = {}
    for layer in layers:
        layer = as_declared(options_class, layer)
        fields = dataclasses.fields(options_class)
        dropped = {field.name for field in fields if _is_contradicted(field, merged, layer)}
        merged = {name: value for name, value in merged.items() if name not in dropped} | layer
    return merged


def _is_contradicted(field: dataclasses.Field[Any], earlier: Layer, later: Layer) -> bool:
    def is_set(layer: Layer, name: str) -> bool:
        return layer.get(name) not in (None, ())

    owner, leader = field.metadata.get("goes_with") or "", field.metadata.get("follows") or ""
    return (
        any(is_set(later, rival) for rival in field.metadata.get("yields_to", ()))
        or (is_set(earlier, owner) and is_set(later, owner) and earlier[owner] != later[owner])
        or (is_set(later, leader) and earlier.get(field.name) == earlier.get(leader))
    )


def as_declared(options_class: type, layer: Layer) -> Values:
    """Give each list setting as a tuple, whether the layer has a list, one value or None."""
    values = dict(layer)
    for name, kind in option_types(options_class).items():
        if kind.many and name in values:
            value = () if values[name] is None else values[name]
            values[name] = tuple(value) if isinstance(value, list | tuple) else (value,)
    return values
