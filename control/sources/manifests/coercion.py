"""Converts parsed YAML or JSON into structs, and allows the loose types of hand-written files."""

import json
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

T = TypeVar("T")

_YAML_BOOLEANS = dict.fromkeys(("y", "yes", "on"), True) | dict.fromkeys(("n", "no", "off"), False)
_shape_of: Callable[[type], inspect.Type] = cache(inspect.type_info)


def convert(value: Any, kind: type[T]) -> T:
    """Convert a value to `kind`. Raises msgspec.ValidationError, which names the field."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:  # rare, so the walk in Python may be slow
        return msgspec.convert(_loosened(value, _shape_of(kind)), kind, strict=False)


def _loosened(value: Any, shape: inspect.Type) -> Any:
    """Allow what msgspec does not: null for an absent field, `yes` for true, a number for text."""
    match shape, value:
        case inspect.UnionType(types=types), _ if value is not None:
            return _loosened(value, next(each for each in types if not isinstance(each, inspect.NoneType)))
        case inspect.StructType(fields=fields), dict():
            present = (field for field in fields if value.get(field.encode_name) is not None)
            return {field.encode_name: _loosened(value[field.encode_name], field.type) for field in present}
        case inspect.DictType(value_type=value_type), dict():
            return {key: _loosened(each, value_type) for key, each in value.items()}
        case inspect.CollectionType(item_type=item_type), list():
            return [_loosened(each, item_type) for each in value]
        case inspect.BoolType(), str():
            return _YAML_BOOLEANS.get(value.lower(), value)
        case inspect.StrType(), None:
            return ""
        case inspect.StrType(), int():
            return json.dumps(value)
    return value
