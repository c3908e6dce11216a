"""The fields that a request may hold. Any other field, type or value is refused by name."""

import json
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    Json,
    field_validator,
    model_validator,
)

T = TypeVar("T")


def _only(neutral: int) -> AfterValidator:
    """`Literal` would take True for 1, and 0 for False."""

    def check(value: int) -> int:
        if value != neutral:
            raise ValueError(f"only {json.dumps(neutral)} is supported")
        return value

    return AfterValidator(check)


Off = Annotated[bool, _only(False)]
One = Annotated[int, _only(1)]
Text = Annotated[str, Field(min_length=0)]  # With a constraint, pydantic refuses lone surrogates.
Count = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[int, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
OneOrMore = Annotated[list[T], BeforeValidator(lambda x: x if isinstance(x, list) else [x])]
Stops = OneOrMore[Annotated[str, Field(min_length=1)]]


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("it must be an object")
        return {key: value for key, value in given.items() if value is not None}

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)


class Variant(Fields):
    """An object whose other fields depend on the field `tag`."""

    tag: ClassVar[str] = "type"
    kinds: ClassVar[dict[str, tuple[str, str]]]  # The required fields, and the optional ones

    @model_validator(mode="after")
    def _check_kind(self) -> "Variant":
        kind = getattr(self, self.tag)
        if kind not in self.kinds:
            raise ValueError(f"{self.tag} must be one of {', '.join(self.kinds)}, got {kind!r}")
        required, optional = (set(names.split()) for names in self.kinds[kind])
        for name in sorted(required - self.model_fields_set):
            raise ValueError(f"{self.tag} {kind!r} needs {name}")
        for name in sorted(self.model_fields_set - required - optional - {self.tag}):
            raise ValueError(f"{name} is not supported with {self.tag} {kind!r}")
        return self


class Media(Fields):
    url: Annotated[str, Field(pattern="^(https?://|data:)")]  # transformers would open a path too.
    detail: Literal["auto"] = "auto"


class Audio(Fields):
    data: Text
    format: Annotated[str, Field(min_length=1)]  # Without it, `data` would be taken for a path.


class Part(Variant):
    kinds = {
        "text": ("text", ""),
        "input_text": ("text", ""),
        "output_text": ("text", "annotations logprobs"),
        "reasoning_text": ("text", ""),
        "image_url": ("image_url", ""),
        "input_image": ("image_url", "detail"),
        "video_url": ("video_url", ""),
        "audio_url": ("audio_url", ""),
        "input_audio": ("input_audio", ""),
    }
    type: Text
    text: Text = ""
    image_url: Annotated[
        Media | None, BeforeValidator(lambda x: {"url": x} if isinstance(x, str) else x)
    ] = None
    detail: Literal["auto"] = "auto"
    video_url: Media | None = None
    audio_url: Media | None = None
    input_audio: Audio | None = None
    annotations: list[Any] = []  # These two describe an earlier reply that the client sends back.
    logprobs: list[Any] = []


Parts = Annotated[
    list[Part],
    BeforeValidator(lambda x: [{"type": "text", "text": x}] if isinstance(x, str) else x),
]
Arguments = Annotated[
    dict[str, Any], BeforeValidator(lambda x: json.loads(x or "{}") if isinstance(x, str) else x)
]


class Call(Fields):
    name: Text
    arguments: Arguments


class ToolCall(Fields):
    id: Text = ""
    index: int = 0  # A client that joins a stream's chunks keeps it.
    type: Literal["function"] = "function"
    function: Call


class Message(Variant):
    tag = "role"
    kinds = {
        "system": ("content", "name"),
        "developer": ("content", "name"),
        "user": ("content", "name"),
        "assistant": ("", "content name tool_calls reasoning_content annotations"),
        "tool": ("content", "name tool_call_id"),
    }
    role: Text
    content: Parts = []
    name: Text = ""
    tool_calls: list[ToolCall] = []
    tool_call_id: Text = ""
    reasoning_content: Text = ""
    annotations: list[Any] = []


class Item(Variant):
    """An element of `input` in the Responses API."""

    kinds = {
        "message": ("role content", "id status annotations"),
        "reasoning": ("", "content summary id status"),
        "function_call": ("call_id name arguments", "id status"),
        "function_call_output": ("call_id output", "id status"),
    }
    type: Text = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Parts = []
    call_id: Text = ""
    name: Text = ""
    arguments: Arguments = {}
    output: Parts = []
    # These describe an earlier reply that the client sends back.
    annotations: list[Any] = []
    summary: list[Any] = []
    id: Text = ""
    status: Text = ""


class Function(Fields):
    name: Text
    description: Text = ""
    parameters: dict[str, Any] = {}
    strict: Off = False


class Tool(Fields):
    type: Literal["function"]
    function: Function


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Off = False


class Format(Fields):
    type: Literal["text"]


class TextOptions(Fields):
    format: Format | None = None


class Settings(Fields):
    """What `generation_config` may set, under the names of transformers' `GenerationConfig`."""

    max_new_tokens: Positive | None = None
    min_new_tokens: Count | None = None
    stop_strings: Stops | None = None
    eos_token_id: OneOrMore[Count] | None = None
    do_sample: bool | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_k: Count | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    typical_p: Annotated[float, Field(gt=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    no_repeat_ngram_size: Count | None = None
    suppress_tokens: list[Count] | None = None
    num_beams: One = Field(1, exclude=True)
    num_return_sequences: One = Field(1, exclude=True)
    # `GenerationConfig.to_json_string` writes these too. They change no answer.
    bos_token_id: int = Field(0, exclude=True)
    pad_token_id: int = Field(0, exclude=True)
    use_cache: bool = Field(True, exclude=True)
    transformers_version: str = Field("", exclude=True)
    from_model_config: bool = Field(False, exclude=True, alias="_from_model_config")


class Request(Fields):
    model: Text | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    generation_config: Json[Settings] | None = None
    user: Text = ""  # It labels the request, and changes no answer.

    def limits(self) -> list[int | None]:
        """Each of these bounds the number of new tokens."""
        raise NotImplementedError


class ChoiceRequest(Request):
    """What the two routes that answer with `choices` share."""

    max_tokens: Positive | None = None
    stop: Stops = []
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,18}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    n: One = 1

    def limits(self) -> list[int | None]:
        return [self.max_tokens]


class ConversationRequest(Request):
    """What the two routes that apply the chat template share."""

    tools: list[Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    top_logprobs: Annotated[int, _only(0)] = 0
    store: Off = False
    service_tier: Literal["auto", "default"] = "auto"
    # These label the request, and change no answer.
    metadata: dict[Text, Text] = {}
    safety_identifier: Text = ""
    prompt_cache_key: Text = ""


class CompletionRequest(ChoiceRequest):
    prompt: Text
    best_of: One = 1
    echo: Off = False


class ChatRequest(ChoiceRequest, ConversationRequest):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Positive | None = None
    logprobs: Off = False
    response_format: Format | None = None
    modalities: list[Literal["text"]] = []

    def limits(self) -> list[int | None]:
        return [self.max_tokens, self.max_completion_tokens]


class ResponseRequest(ConversationRequest):
    input: Annotated[list[Item], Field(min_length=1)]
    instructions: Text = ""
    max_output_tokens: Positive | None = None
    text: TextOptions | None = None
    truncation: Literal["disabled"] = "disabled"
    background: Off = False
    include: Annotated[list[str], Field(max_length=0)] = []

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        """A text, or a list of a message's parts, is what the user says."""
        match given:
            case str() | [{"type": "text" | "input_text" | "input_image"}, *_]:
                return [{"role": "user", "content": given}]
        return given

    @field_validator("tools", mode="before")
    @classmethod
    def _as_chat_tools(cls, given: Any) -> Any:
        def nested(tool: Any) -> Any:
            match tool:
                case {"type": "function", **function} if "function" not in function:
                    return {"type": "function", "function": function}
            return tool

        return [nested(tool) for tool in given] if isinstance(given, list) else given

    def limits(self) -> list[int | None]:
        return [self.max_output_tokens]
