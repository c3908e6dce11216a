"""transformers' handlers, behind a check of the whole request that comes before the first byte."""

import json
import time
from collections.abc import AsyncIterator
from typing import Any, TypeVar

from fastapi.responses import JSONResponse
from openai.types import CompletionUsage
from pydantic import ValidationError
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.systemone import SystemOneHandler
from transformers.cli.serving.utils import (
    BaseHandler,
    EventStream,
    ReasoningText,
    ToolCall,
    build_response_parser,
    prompt_length,
)

from latenta.integrations.transformers.server import fields, prompts
from latenta.integrations.transformers.server.answers import Answer
from latenta.integrations.transformers.server.errors import RefusalError, describe, refusal_of
from latenta.integrations.transformers.server.runners import longest_question
from latenta.integrations.transformers.server.settings import check_length, sampling_of

R = TypeVar("R", bound=fields.Request)


def _event(data: Any) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _usage(inputs: dict[str, Any], answer: Answer) -> CompletionUsage:
    prompt, new = prompt_length(inputs), answer.total_tokens
    return CompletionUsage(prompt_tokens=prompt, completion_tokens=new, total_tokens=prompt + new)


def _ended(stream: Any, answer: Answer) -> EventStream:
    """Ends a stream of choices as OpenAI does: with an error object, or with [DONE]."""

    async def events() -> AsyncIterator[str]:
        try:
            async for chunk in stream.body_iterator:
                if answer.error:
                    yield _event({"error": describe(500, str(answer.error))})
                    return
                yield chunk
            yield "data: [DONE]\n\n"
        finally:
            answer.cancel()

    return EventStream(events(), media_type=stream.media_type)


class _Checked(BaseHandler):
    def read(self, kind: type[R], body: dict[str, Any]) -> tuple[R, Any]:
        """Returns the request, and the engine of its model."""
        try:
            request = kind.model_validate(body)
        except ValidationError as error:
            raise refusal_of(error.errors()) from error
        return request, self.model_manager.get_engine(request.model)

    @staticmethod
    def _get_finish_reason(answer: Any, completion_tokens: int, tool_calls: bool = False) -> str:
        return "length" if answer.is_cut_short else "tool_calls" if tool_calls else "stop"


class Chat(_Checked, ChatCompletionHandler):
    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        request, engine = self.read(fields.ChatRequest, body)
        inputs = await self.run_in_thread(
            prompts.render, engine, request, request.messages, "messages"
        )
        answer: Any = Answer(sampling_of(request, engine, "messages", prompt_length(inputs)))
        tools = prompts.tools_of(request)
        if request.stream:
            options = request.stream_options.given()
            stream = self._streaming(request_id, engine, inputs, answer, tools, options)
            return _ended(stream, answer)
        ids = inputs["input_ids"]
        parser = build_response_parser(engine.processor, engine.model_config, ids, tools)
        answer.start(engine, inputs, parser)
        items = await answer.whole()
        calls = [
            {"id": f"{request_id}_tool_call_{i}", "type": "function", "function": vars(call)}
            for i, call in enumerate(x for x in items if isinstance(x, ToolCall))
        ]
        text, reasoning = ("".join(x for x in items if type(x) is y) for y in (str, ReasoningText))
        reason = self._get_finish_reason(answer, answer.total_tokens, bool(calls))
        usage = _usage(inputs, answer)
        return self._build_completion(
            request_id, text, engine.model_id, reason, usage, calls or None, reasoning or None
        )


class Completions(_Checked, CompletionHandler):
    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        request, engine = self.read(fields.CompletionRequest, body)
        tensors = None if engine.use_cb else "pt"
        inputs = await self.run_in_thread(engine.tokenizer, request.prompt, return_tensors=tensors)
        ids = inputs["input_ids"] if engine.use_cb else inputs["input_ids"][0].tolist()
        answer: Any = Answer(sampling_of(request, engine, "prompt", len(ids)), continues=ids)
        if request.stream:
            options = request.stream_options.given()
            stream = self._streaming(request_id, engine, inputs, answer, None, options)
            return _ended(stream, answer)
        answer.start(engine, inputs, None)
        text = "".join(await answer.whole())
        reason = self._get_finish_reason(answer, answer.total_tokens)
        return {
            "id": request_id,
            "object": "text_completion",
            "created": int(time.time()),
            "model": engine.model_id,
            "choices": [{"index": 0, "text": text, "logprobs": None, "finish_reason": reason}],
            "usage": _usage(inputs, answer).model_dump(exclude_none=True),
        }


class Responses(_Checked, ResponseHandler):
    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        request, engine = self.read(fields.ResponseRequest, body)
        messages = prompts.messages_of(request)
        inputs = await self.run_in_thread(prompts.render, engine, request, messages, "input")
        answer: Any = Answer(sampling_of(request, engine, "input", prompt_length(inputs)))
        options = {
            "tools": prompts.tools_of(request),
            "parallel_tool_calls": request.parallel_tool_calls,
        }
        stream = self._streaming(request_id, engine, options, inputs, answer)
        events = self._with_status(stream, request, answer)
        if request.stream:
            return EventStream(events, media_type=stream.media_type)
        *_, last = [chunk async for chunk in events]
        if answer.error:
            raise answer.error
        return JSONResponse(json.loads(last.removeprefix("data: "))["response"])

    @staticmethod
    async def _with_status(
        stream: Any, request: fields.ResponseRequest, answer: Answer
    ) -> AsyncIterator[str]:
        """transformers calls every response completed, and repeats none of its settings."""
        try:
            async for chunk in stream.body_iterator:
                if '"type":"response.completed"' not in chunk:
                    yield chunk
                    continue
                event = json.loads(chunk.removeprefix("data: "))
                repeated = {"instructions", "max_output_tokens", "metadata", "temperature", "top_p"}
                event["response"] |= request.model_dump(
                    include={*repeated, "tool_choice", "user"}, exclude_unset=True
                )
                tools = [{"type": "function", **x.function.given()} for x in request.tools]
                event["response"]["tools"] = tools
                if answer.is_cut_short:
                    details = {"reason": "max_output_tokens"}
                    event["response"] |= {"status": "incomplete", "incomplete_details": details}
                    event["type"] = "response.incomplete"
                yield _event(event)
        finally:
            answer.cancel()


class Decisions(SystemOneHandler):
    """transformers checks the fields of this route itself, but not the prompts' length."""

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        asked = self._validate_request(body).model_dump(exclude={"model"})
        engine: Any = self.model_manager.get_engine(body.get("model"))
        check_length(engine, "state", await engine.submit(longest_question, asked))
        return await super().handle_request(body, request_id)


class NoTranscription:
    async def handle_request(self, request: Any) -> None:
        raise RefusalError("model", "latenta serves no model that transcribes audio")
