"""Applies the chat template, and refuses what the template or the model would leave out."""

from collections.abc import Callable
from typing import Any

from transformers.cli.serving.utils import BaseHandler, Modality, get_response_template
from transformers.utils.chat_template_utils import _get_template_variables

from latenta.integrations.transformers.server.answers import Engine
from latenta.integrations.transformers.server.errors import RefusalError
from latenta.integrations.transformers.server.fields import (
    ConversationRequest,
    Message,
    ResponseRequest,
)

Turn = dict[str, Any]

# The part of a processor that reads each kind of content.
_READERS = {
    "image_url": "image_processor",
    "input_image": "image_processor",
    "video_url": "video_processor",
    "audio_url": "feature_extractor",
    "input_audio": "feature_extractor",
}
_RESERVED = {"messages", "tools", "add_generation_prompt"}
_MARK = "latenta"

# A template uses a part of a conversation if its text changes along with that part.
_CHANGES: dict[str, Callable[[Turn], Turn]] = {
    "system messages": lambda x: x | {"content": _MARK} if x["role"] == "system" else x,
    "tool messages": lambda x: x | {"content": _MARK} if x["role"] == "tool" else x,
    "tool_calls": lambda x: {key: value for key, value in x.items() if key != "tool_calls"},
    "name": lambda x: x | {"name": x["name"] + _MARK} if "name" in x and x["role"] != "tool" else x,
}


def messages_of(request: ResponseRequest) -> list[Message]:
    """The items of the Responses API, as a chat."""
    chat: list[Turn] = []
    reasoning: Turn = {}
    for item in request.input:
        given = item.given()
        if item.type == "reasoning":
            reasoning = {"reasoning_content": "".join(part.text for part in item.content)}
            continue
        if item.type == "message":
            chat.append({"role": item.role, "content": given["content"]})
        elif item.type == "function_call_output":
            chat.append({"role": "tool", "tool_call_id": item.call_id, "content": given["output"]})
        else:
            if not chat or chat[-1]["role"] != "assistant":
                chat.append({"role": "assistant"})
            function = {"name": item.name, "arguments": item.arguments}
            call = {"id": item.call_id, "type": "function", "function": function}
            chat[-1].setdefault("tool_calls", []).append(call)
        if chat[-1]["role"] == "assistant":
            chat[-1] |= reasoning
        reasoning = {}
    if request.instructions:
        chat.insert(0, {"role": "system", "content": request.instructions})
    return [Message.model_validate(turn) for turn in chat]


def tools_of(request: ConversationRequest) -> list[dict[str, Any]] | None:
    return [x.given() for x in request.tools if request.tool_choice != "none"] or None


def _turn_of(engine: Engine, message: Message, param: str) -> Turn:
    """transformers converts the content. It would drop the other fields, and unknown parts."""
    for part in message.content:
        reader = _READERS.get(part.type)
        if reader and (engine.modality == Modality.LLM or not hasattr(engine.processor, reader)):
            raise RefusalError(param, f"this model does not take content of type {part.type!r}")
    turn = message.given() | {"role": "system" if message.role == "developer" else message.role}
    parts = [x.given() | ({} if x.type in _READERS else {"type": "text"}) for x in message.content]
    (converted,) = BaseHandler.get_processor_inputs_from_messages(
        [{"role": turn["role"], "content": parts}], engine.modality
    )
    return {key: value for key, value in turn.items() if value} | converted


def _check_options(engine: Engine, request: ConversationRequest, param: str) -> None:
    templates: Any = engine.processor.chat_template
    if not templates:
        raise RefusalError(param, "this model has no chat template; use /v1/completions")
    sources = templates.values() if isinstance(templates, dict) else [templates]
    known = {name for source in sources for name in _get_template_variables(source)} - _RESERVED
    if hasattr(engine.processor, "video_processor"):
        known.add("num_frames")
    for name in sorted(request.chat_template_kwargs.keys() - known):
        raise RefusalError(f"chat_template_kwargs.{name}", "the chat template has no such option")
    if tools_of(request):
        reply = get_response_template(engine.processor, engine.model_config) or {}
        if "tool_calls" not in reply.get("fields", ()):
            raise RefusalError("tools", "transformers cannot parse this model's tool calls")
        if not request.parallel_tool_calls:
            raise RefusalError("parallel_tool_calls", "only true is supported")


def render(
    engine: Engine, request: ConversationRequest, messages: list[Message], param: str
) -> dict[str, Any]:
    """The model's inputs. `param` is the field that the messages came from."""
    _check_options(engine, request, param)
    turns = [_turn_of(engine, message, param) for message in messages]
    tools, options = tools_of(request), dict(request.chat_template_kwargs)

    def apply(turns: list[Turn], tools: Any, **more: Any) -> Any:
        return engine.processor.apply_chat_template(
            turns, tools=tools, add_generation_prompt=True, **options, **more
        )

    def is_ignored(changed: list[Turn], changed_tools: Any) -> bool:
        if (changed, changed_tools) == (turns, tools):
            return False
        try:
            return bool(apply(changed, changed_tools, tokenize=False) == text)
        except Exception:  # The template has noticed the change.
            return False

    more: dict[str, Any] = {"return_tensors": None if engine.use_cb else "pt"}
    if any(part.type == "video_url" for message in messages for part in message.content):
        options.setdefault("num_frames", 32)  # As in `transformers serve`
        more["load_audio_from_video"] = hasattr(engine.processor, "feature_extractor")
    try:
        text = apply(turns, tools, tokenize=False)
        inputs: dict[str, Any] = apply(turns, tools, tokenize=True, return_dict=True, **more)
    except Exception as error:  # Templates and the readers of images have errors of their own.
        raise RefusalError(param, f"{type(error).__name__}: {error}") from error
    if is_ignored(turns, None):
        raise RefusalError("tools", "this model's chat template ignores them")
    for name, change in _CHANGES.items():
        if is_ignored([change(turn) for turn in turns], tools):
            raise RefusalError(param, f"this model's chat template ignores {name}")
    return inputs
