"""Turns a request's tokens into text as they arrive, and ends it at a stop string."""

import asyncio
import re
from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream
from transformers.cli.serving.model_manager import EngineClient
from transformers.cli.serving.utils import Detokenizer, ReasoningText, _StreamError

from latenta.integrations.transformers.server.runners import Loader
from latenta.integrations.transformers.server.sampling import Sampling


class StopStrings:
    """Passes text on up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops, self.held, self.found = stops, "", False
        self.pattern = re.compile("|".join(map(re.escape, stops))) if stops else None

    def feed(self, text: str) -> str:
        text = self.held + text
        if self.pattern and (match := self.pattern.search(text)):
            self.held, self.found = "", True
            return text[: match.start()]
        starts = (i for i in range(len(text)) if any(x.startswith(text[i:]) for x in self.stops))
        end = next(starts, len(text))
        self.held = text[end:]
        return text[:end]


class Answer:
    """One request's generation. transformers' handlers read it as their queue and streamer.

    The queue holds text, reasoning and tool calls, and ends with None or an error.
    """

    def __init__(self, sampling: Sampling, continues: Sequence[int] = ()) -> None:
        """`continues` is the prompt, if the answer carries on its text, for the first space."""
        self.sampling, self.continues = sampling, list(continues)
        self.stop = StopStrings(sampling.config.stop_strings or ())
        self.queue: asyncio.Queue[Any] = asyncio.Queue()
        self.total_tokens, self.has_ended = 0, False
        self.error: Exception | None = None
        self.begun: set[type] = set()

    def start(self, engine: "Engine", inputs: dict[str, Any], parser: Any) -> None:
        self.is_parsed = parser is not None
        tokenizer = engine.tokenizer.backend_tokenizer
        sink: Any = self
        self.decoder = Detokenizer(tokenizer, sink, parser)
        self.decoder._decode_stream = DecodeStream(self.continues, skip_special_tokens=True)
        self.task = asyncio.create_task(self._run(engine, inputs))

    async def _run(self, engine: "Engine", inputs: dict[str, Any]) -> None:
        streamer: Any = self
        try:
            await engine._send_request("generate", (dict(inputs), self.sampling), streamer)
            self.decoder.end()
        except Exception as error:
            self.error = error
            self.queue.put_nowait(_StreamError(str(error)))

    def put_token(self, token: int) -> None:
        self.total_tokens += 1
        self.has_ended = token in (self.sampling.config.eos_token_id or ())
        if self.is_parsed or not self.has_ended:  # A parser needs it to close its last region.
            self.decoder.put_token(token)

    def put_nowait(self, item: Any) -> None:
        """Takes what the decoder has made of the tokens."""
        if self.stop.found:
            return
        if self.is_parsed and isinstance(item, str) and (kind := type(item)) not in self.begun:
            item = kind(item.lstrip())  # The template's line breaks are no part of the answer.
            self.begun.update([kind] if item else [])
        if isinstance(item, str) and not isinstance(item, ReasoningText):
            items = [self.stop.feed(item)]
        else:
            items, self.stop.held = [self.stop.held, item], ""
        if self.stop.found:
            items.append(None)
            self.cancel()
        for each in items:
            if each != "":
                self.queue.put_nowait(each)

    def cancel(self) -> None:
        self.task.cancel()

    @property
    def is_cut_short(self) -> bool:
        return not (self.has_ended or self.stop.found)

    async def whole(self) -> list[Any]:
        """Waits for the end, and returns all that the queue has held."""
        items = []
        try:
            while (item := await self.queue.get()) is not None:
                if self.error:
                    raise self.error
                items.append(item)
        finally:
            self.cancel()
        return items


class Engine(EngineClient):
    """Starts the model's process, and sends it requests."""

    def __init__(self, name: str, loader: Loader, state: Any, cache_tokens: int) -> None:
        super().__init__(name, loader, state)
        self.tokenizer: Any = getattr(self.processor, "tokenizer", self.processor)
        self.capacity = min(cache_tokens, state.context_length(self.model_config) or cache_tokens)
        self.start()
        self.generation_config = asyncio.run(self._send_request("describe", ()))

    def generate_streaming(
        self, inputs: dict[str, Any], generation_kwargs: Any, response_parser: Any = None
    ) -> Any:
        """The handlers pass an `Answer` in the place of transformers' keywords."""
        answer = generation_kwargs
        answer.start(self, inputs, response_parser)
        return answer.queue, answer
