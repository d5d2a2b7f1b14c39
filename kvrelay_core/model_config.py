"""The part of config.json that routers and pods both read, and the types of every family's fields."""

from typing import Annotated, Any, Self, get_args

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)


def must_be(words: str) -> WrapValidator:
    """Gives every way in which a field can be wrong the same plain message."""

    def check(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {words}") from None

    return WrapValidator(check)


def as_whole(value: object) -> object:
    """A script that edits a config may write 4096 as 4096.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


_Whole = BeforeValidator(as_whole)
Size = Annotated[int, Field(gt=0, lt=2**31), _Whole, must_be("a positive whole number")]
Count = Annotated[int, Field(ge=0, lt=2**31), _Whole, must_be("a whole number from 0")]
Positive = Annotated[float, Field(gt=0, lt=1e30), must_be("a positive number")]
NotNegative = Annotated[float, Field(ge=0, lt=1e30), must_be("a number from 0")]
Flag = Annotated[bool, must_be("true or false")]
WholeNumbers = Annotated[
    list[Annotated[int, _Whole]],
    BeforeValidator(lambda value: [value] if isinstance(value, int | float) else value),
    must_be("a list of whole numbers"),
]


class Section(BaseModel):
    """A JSON object in a config. A null means the default, unless the field can be None."""

    model_config = ConfigDict(strict=True, frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        nullable = {
            name for name, field in cls.model_fields.items() if type(None) in get_args(field.annotation)
        }
        return {key: value for key, value in given.items() if value is not None or key in nullable}

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        """Raises ValueError with one line that names the first wrong field."""
        try:
            return cls.model_validate(given)
        except ValidationError as errors:
            error = errors.errors()[0]
        field, problem = ".".join(map(str, error["loc"])), error["msg"].removeprefix("Value error, ")
        if error["type"] == "missing":
            raise ValueError(f"{field} is missing")
        if not field:  # a rule about several fields, which it names itself
            raise ValueError(problem)
        problem = (
            "must be an object" if error["type"] == "model_type" else problem.replace("Input should", "must")
        )
        raise ValueError(f"{field} {problem}, not {error['input']!r}")


class RopeConfig(Section):
    """What is None here comes from the top level of the config, or else follows from other fields."""

    rope_type: str = Field(default="default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: Positive | None = None
    partial_rotary_factor: Positive | None = None
    original_max_position_embeddings: Positive | None = None
    factor: Positive | None = None
    attention_factor: Positive | None = None
    # llama3
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    # yarn
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    mscale: NotNegative = 0
    mscale_all_dim: NotNegative = 0
    truncate: Flag = True
    llama_4_scaling_beta: NotNegative = 0
    # longrope
    short_factor: list[Positive] | None = None
    long_factor: list[Positive] | None = None
    # GGUF, on top of any type
    divisors: str | None = None  # the name of a tensor that divides each pair's frequency
    gain: Positive = 1


class TextConfig(Section):
    vocab_size: Size
    max_position_embeddings: Size
    original_max_position_embeddings: Size | None = None
    eos_token_id: WholeNumbers = []
    dtype: str = Field(default="float32", validation_alias=AliasChoices("dtype", "torch_dtype"))
    # transformers 4 wrote the first, and 5 writes the second.
    rope_scaling: RopeConfig | None = None
    rope_parameters: RopeConfig = RopeConfig()

    @property
    def stored_rope(self) -> RopeConfig:
        return (
            self.rope_scaling
            if self.rope_scaling and self.rope_scaling.model_fields_set
            else self.rope_parameters
        )

    @property
    def original_length(self) -> float:
        """The context that the model was trained on, before any scaling of its rope."""
        own = self.stored_rope.original_max_position_embeddings
        return self.original_max_position_embeddings or own or self.max_position_embeddings

    @property
    def context_length(self) -> int:
        # Qwen's instructions for YaRN add the scaling and leave max_position_embeddings as it was.
        factor = (self.stored_rope.rope_type == "yarn" and self.stored_rope.factor) or 0
        return max(self.max_position_embeddings, min(int(self.original_length * factor), 2**31 - 1))
