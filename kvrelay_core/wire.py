"""Converts between frozen dataclasses and the protobuf messages that have the same fields."""

import functools
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from types import MappingProxyType, NoneType, UnionType
from typing import Any, TypeVar

from google.protobuf.message import Message

M = TypeVar("M", bound=Message)
T = TypeVar("T")

_SCALARS = frozenset({int, float, bool, str, bytes})


def to_proto(message_type: type[M], value: object) -> M:
    """A field that is None or () stays unset."""
    return message_type(**_plain(value))


def from_proto(value_type: type[T], message: Message) -> T:
    """An unset field becomes None if the dataclass allows it."""
    readers, unset = _fields(value_type, type(message))  # type: ignore[arg-type]
    values = unset.copy()
    for field, value in message.ListFields():
        if read := readers.get(name := field.name):
            values[name] = read(value)
    return value_type(**values)


def _plain(value: Any) -> Any:
    if hasattr(value, "__dataclass_fields__"):
        return {
            name: item if type(item) in _SCALARS else _plain(item)
            for name, item in vars(value).items()
            if item is not None and (type(item) is not tuple or item)
        }
    if isinstance(value, tuple | list) and value and type(value[0]) not in _SCALARS:
        return [_plain(item) for item in value]
    return value


@functools.cache
def _fields(
    value_type: type, message_type: type[Message]
) -> tuple[dict[str, Callable[[Any], Any]], dict[str, Any]]:
    """How to read each field, and its value when it is unset. Every token passes here several times."""
    readers, unset = {}, {}
    for name, hint in typing.get_type_hints(value_type).items():
        optional = isinstance(hint, UnionType)
        if optional:
            (hint,) = (member for member in typing.get_args(hint) if member is not NoneType)
        readers[name] = _reader(hint)
        unset[name] = None if optional else readers[name](getattr(message_type(), name))
        if readers[name] is dict:
            unset[name] = MappingProxyType({})  # all messages share it
    return readers, unset


def _reader(hint: Any) -> Callable[[Any], Any]:
    origin = typing.get_origin(hint)
    if origin is Mapping:
        return dict
    if origin in (tuple, Sequence):
        read_item = _reader(typing.get_args(hint)[0])
        return lambda items: tuple(map(read_item, items))
    if isinstance(hint, type) and is_dataclass(hint):
        return functools.partial(from_proto, hint)
    return typing.cast(Callable[[Any], Any], hint)  # int, float, bool, str or bytes
