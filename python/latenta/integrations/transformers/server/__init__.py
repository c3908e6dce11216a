"""transformers' OpenAI-compatible server, with the model on latenta.

Its routes, its model process, its scheduler and its replies are used as they are. The modules here
make sure that each field of a request is either honoured or refused by name.
"""

import logging
from collections.abc import Collection
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException
from transformers import ContinuousBatchingConfig
from transformers.cli.serving.model_manager import ModelManager
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import (
    GenerationState,
    canonical_model_id,
    freeze_garbage_collector,
    set_serve_log_level,
)

from latenta.integrations.transformers import scheduler
from latenta.integrations.transformers.server import errors, handlers
from latenta.integrations.transformers.server.answers import Engine
from latenta.integrations.transformers.server.origins import OwnOriginOnly
from latenta.integrations.transformers.server.runners import Loader

__all__ = ["Loader", "serve"]


class _OneModel(ModelManager):
    def __init__(self, name: str, engine: Engine) -> None:
        super().__init__(engine.loader, engine.generation_state)
        self.force_model = name
        self.engines[canonical_model_id(name)] = engine

    def load_model_streaming(self, model: str) -> Any:
        self.get_engine(model)  # This refuses another model before the stream starts.
        return super().load_model_streaming(model)


def _build_app(models: _OneModel, hosts: Collection[str] | None) -> FastAPI:
    state = models.generation_state
    transcription: Any = handlers.NoTranscription()
    app = build_server(
        models,
        handlers.Chat(models, state),
        handlers.Completions(models, state),
        handlers.Responses(models, state),
        transcription,
        handlers.Decisions(models, state),
    )

    @app.get("/v1/models/{name:path}")
    def describe_model(name: str) -> dict[str, Any]:
        if name != models.force_model:
            raise HTTPException(404, f"The model is {models.force_model!r}, not {name!r}")
        return models.list_models()[0]

    errors.install(app)
    app.add_middleware(OwnOriginOnly, hosts=hosts)
    return app


def serve(
    name: str,
    loader: Loader,
    *,
    host: str,
    port: int,
    hosts: Collection[str] | None,
    cache_tokens: int,
    page_size: int,
) -> None:
    """Serves the model as `name` until it is interrupted. `hosts` is as in `OwnOriginOnly`."""
    set_serve_log_level(logging.INFO)
    batching = ContinuousBatchingConfig(
        page_size=page_size,
        num_blocks=-(-cache_tokens // page_size),
        max_batch_tokens=min(cache_tokens, 2048),
        scheduler_type=scheduler.NAME if loader.device == "cpu" else "fifo",
        use_async_batching=False,  # The samplers need each token before the next step starts.
    )
    engine = Engine(name, loader, GenerationState(True, cb_config=batching), cache_tokens)

    async def exit_with_the_model() -> None:
        server.should_exit |= engine.is_dead

    app = _build_app(_OneModel(name, engine), hosts)
    config = uvicorn.Config(app, host, port, callback_notify=exit_with_the_model, timeout_notify=5)
    server = uvicorn.Server(config)
    freeze_garbage_collector()
    server.run()
    if engine.is_dead:
        raise RuntimeError(engine.fatal_error)
