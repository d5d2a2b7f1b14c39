"""Converts between frozen dataclasses and the protobuf messages that have the same fields."""

import functools
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from types import MappingProxyType, NoneType, UnionType
from typing import Any, TypeVar

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

M = TypeVar("M", bound=Message)
T = TypeVar("T")

_Reader = Callable[[Any], Any]

_SCALARS = frozenset({int, float, bool, str, bytes})


def to_proto(message_type: type[M], value: object) -> M:
    """A field that is None or () stays unset."""
    return message_type(**_plain(value))


def from_proto(value_type: type[T], message: Message) -> T:
    """An unset field becomes None if the dataclass allows it."""
    return _message_reader(value_type, type(message))(message)  # type: ignore[arg-type, no-any-return]


def assemble(value_type: type[T], values: dict[str, Any]) -> T:
    """Make a dataclass as pickle does, without __init__, which in a frozen one costs a call for each field.

    It keeps `values`. A field that is left out reads as its default, which must not come from a factory.
    """
    value = object.__new__(value_type)
    object.__setattr__(value, "__dict__", values)
    return value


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
def _message_reader(value_type: type, message_type: type[Message]) -> _Reader:
    """Every token passes through these readers, so all that can be is worked out beforehand."""
    blank, readers, unset = message_type(), {}, {}
    for name, hint in typing.get_type_hints(value_type).items():
        optional = isinstance(hint, UnionType)
        if optional:
            (hint,) = (member for member in typing.get_args(hint) if member is not NoneType)
        field = blank.DESCRIPTOR.fields_by_name[name]
        read = _reader(hint, field.message_type)
        readers[field] = name, read
        unset[name] = None if optional else read(getattr(blank, name))
        if read is dict:
            unset[name] = MappingProxyType({})  # all messages share it

    def read_message(message: Message) -> object:
        values = unset.copy()
        for field, value in message.ListFields():
            if field in readers:
                name, read = readers[field]
                values[name] = read(value)
        return assemble(value_type, values)

    return read_message


def _reader(hint: Any, descriptor: Any) -> _Reader:
    """`descriptor` is that of the field's message type, if it has one."""
    origin = typing.get_origin(hint)
    if origin is Mapping:
        return dict
    if origin in (tuple, Sequence):
        read_item = _reader(typing.get_args(hint)[0], descriptor)
        return tuple if read_item in _SCALARS else lambda items: tuple(map(read_item, items))
    if isinstance(hint, type) and is_dataclass(hint):
        return _message_reader(hint, GetMessageClass(descriptor))  # type: ignore[arg-type]
    return typing.cast(_Reader, hint)  # int, float, bool, str or bytes
