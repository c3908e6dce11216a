"""Gives every error OpenAI's form, which its clients show to their users."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from transformers.cli.serving.utils import EngineDeadError, ModelNotServedError


class RefusalError(ValueError):
    """The field `param` of a request cannot be honoured."""

    def __init__(self, param: str, reason: str, code: str | None = None) -> None:
        super().__init__(f"{param}: {reason}")
        self.param, self.code = param, code


def refusal_of(problems: Sequence[Mapping[str, Any]]) -> RefusalError:
    """Names each field in a list of pydantic's errors."""
    found = []
    for problem in problems:
        steps = (f"[{x}]" if isinstance(x, int) else f".{x}" for x in problem["loc"])
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            reason = "this field is not supported"
        elif problem["type"] == "literal_error":
            reason = f"only {problem['ctx']['expected']} is supported"
        found.append(("".join(steps).removeprefix(".").removeprefix("body.") or "body", reason))
    (param, reason), *others = found
    return RefusalError(param, "; ".join([reason, *map(": ".join, others)]))


def describe(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> dict[str, str | None]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    error = {"message": message, "type": kind, "param": param, "code": code}
    # A message may quote the request, whose JSON may hold half of a surrogate pair.
    return {key: x and x.encode(errors="replace").decode() for key, x in error.items()}


def reply(status: int, message: str, param: str | None = None, code: str | None = None) -> Response:
    return JSONResponse({"error": describe(status, message, param, code)}, status)


async def _answer(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = RefusalError("body", "it must be a JSON object, sent as application/json")
    elif isinstance(error, HTTPException) and isinstance(error.detail, list):
        error = refusal_of(error.detail)
    elif isinstance(error, ModelNotServedError):
        error = RefusalError("model", str(error), "model_not_found")
    if isinstance(error, RefusalError):
        return reply(400, str(error), error.param, error.code)
    if isinstance(error, HTTPException):
        status = 400 if error.status_code == 422 else error.status_code
        response = reply(status, f"{request.method} {request.url.path}: {error.detail}")
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, ValueError):
        return reply(400, str(error))
    response = reply(503 if isinstance(error, EngineDeadError) else 500, str(error))
    response.headers["Connection"] = "close"  # uvicorn closes it when it logs the error.
    return response


def install(app: FastAPI) -> None:
    for kind in (RequestValidationError, HTTPException, ValueError, EngineDeadError, Exception):
        app.add_exception_handler(kind, _answer)
