"""Reads a JSON body into typed objects, and names the field that is wrong."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

import pydantic
import pydantic_core
from pydantic import BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from kvrelay_core.errors import ContextLengthError, InvalidRequestError
from router_service.request.served_model import check_lengths, check_messages

JsonObject = dict[str, Any]

# Parsing holds the GIL for longer the more values a body has. Counting commas and brackets bounds them.
_MAX_VALUES = 1 << 20
# pydantic holds the GIL while it collects errors, so fields are limited and a list stops at its first error.
_MAX_FIELDS = 100
_MAX_NAME_LENGTH = 100
T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _as_whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


JsonText = Annotated[str, BeforeValidator(_as_text)]  # text, or any other value written as JSON
Whole = Annotated[int, BeforeValidator(_as_whole)]  # many languages write 40 as 40.0


class BodyError(InvalidRequestError):
    def __init__(self, param: str, message: str, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status


class _FieldError(ValueError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(reason)
        self.name = name


class Object(pydantic.BaseModel):
    """Null is the same as absent. A field that the class lacks is passed over, unless `objection` has one."""

    model_config = ConfigDict(strict=True)

    @classmethod
    def objection(cls, name: str, value: object) -> str | None:
        """Why a field that the class lacks is refused, if it is."""
        return None

    @model_validator(mode="before")
    @classmethod
    def _sort_fields(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > _MAX_FIELDS:
            raise ValueError(f"has {len(given)} fields; the limit is {_MAX_FIELDS}")
        known = {field.alias or name for name, field in cls.__pydantic_fields__.items()}
        given = {name[:_MAX_NAME_LENGTH]: value for name, value in given.items() if value is not None}
        for name, value in given.items():
            if name in known:
                if isinstance(value, list | dict):
                    check_lengths(**{name: value})
            elif reason := cls.objection(name, value):
                raise _FieldError(name, reason)
            else:
                pass_over(info, name)
        return given

    @classmethod
    def parse(cls, data: bytes, passed_over: set[str] | None = None) -> Self:
        """Adds to `passed_over` the name of each field and part that was left unread."""
        if (count := sum(map(data.count, (b",", b"[", b"{")))) > _MAX_VALUES:
            raise BodyError(
                "", f"the body has {count} commas and opening brackets; the limit is {_MAX_VALUES}"
            )
        try:
            given = pydantic_core.from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
        except ValueError as error:
            raise BodyError("", f"the body is not valid JSON: {error}") from None
        for name in ("messages", "input"):
            if isinstance(given, dict) and isinstance(messages := given.get(name), list):
                with named_as({"messages": name}):
                    check_messages(messages)
        return cls.read(given, passed_over)

    @classmethod
    def read(cls, given: object, passed_over: set[str] | None = None) -> Self:
        try:
            with named_as({}):
                return cls.model_validate(given, context=passed_over)
        except pydantic.ValidationError as errors:
            error = errors.errors(include_url=False)[0]
        steps = [step for step in error["loc"] if step != "[key]"]
        match error["type"]:
            case "missing":
                reason = "is required"
            case "value_error":
                reason = str(cause := error["ctx"]["error"])
                steps += [cause.name] if isinstance(cause, _FieldError) else []
            case "model_type" | "dict_type":
                reason = "should be an object"
            case _:
                reason = f"{error['msg'].removeprefix('Input ')}, not {json.dumps(error['input'])[:60]}"
        path = "".join(f"[{each}]" if isinstance(each, int) else f".{each[:100]}" for each in steps)[1:]
        raise BodyError(path, f"{path or 'the body'} {reason}")


class Options(Object):
    """An object whose every field bears on the answer, so one that the class lacks must be off."""

    HARMLESS: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    def objection(cls, name: str, value: object) -> str | None:
        return "is not supported" if value and name not in cls.HARMLESS else None


def pass_over(info: ValidationInfo, name: str) -> None:
    if info.context is not None:
        info.context.add(name[:_MAX_NAME_LENGTH])


@contextlib.contextmanager
def named_as(names: Mapping[str, str], fields: Mapping[str, object] | None = None) -> Iterator[None]:
    """Give a router's error its `param`. Its message starts with a gRPC field, which `names` may rename.

    If it starts with neither one of `names` nor one of the body's `fields`, the prompt is at fault.
    """
    try:
        yield
    except BodyError:
        raise
    except InvalidRequestError as error:
        message = str(error)
        param = re.split(r"\W", message)[0]
        if param in names and param != "prompt":
            rest = message.removeprefix(param)
            # An API that renames messages also numbers them in its own way.
            rest = re.sub(r"^\[\d+\]", "[]", rest) if param == "messages" else rest
            param, message = names[param], names[param] + rest
        elif fields is not None and (param == "prompt" or param not in fields):
            param = names.get("prompt", "prompt")
        code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
        raise BodyError(param, message, code) from error
