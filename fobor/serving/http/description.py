"""The endpoint's answers, and the OpenAPI description that is made from them.

FastAPI would not write this for us. It describes only bodies that it parses itself, and it reads those whole before any
limit applies. It would also add pydantic to the serving install and to its start-up time.
"""

from typing import Any, Literal

import msgspec

from fobor.runtime.results import Result
from fobor.serving.http.uploads import MAX_BOXES, MAX_PHOTOS
from fobor.system.version import __version__

BYTES = {"type": "string", "format": "binary"}
BASE64 = {"type": "string", "contentEncoding": "base64"}
BOX = "LEFT,TOP,RIGHT,BOTTOM, in pixels or as shares of the one photo. Each box gets a result."
BOXES = {
    "type": "array",
    "items": {"type": "array", "items": {"type": "number"}, "description": BOX},
    "maxItems": MAX_BOXES,
}
REFUSALS = {
    "400": "The request holds no photo or too many, or its form, JSON or boxes can't be read.",
    "408": "The body took too long to arrive.",
    "413": "The body is too large.",
    "500": "No engine runs.",
    "503": "Too many photos or uploads are waiting. Try again after Retry-After seconds.",
}


class Answer(msgspec.Struct):
    """A result for each photo or box, in order, and the revision of the bundle that gave them all."""

    results: list[Result]
    revision: str


class Health(msgspec.Struct):
    """The status is "down" while no engine runs. `stale` is true while a changed bundle does not load."""

    status: Literal["ok", "down"]
    revision: str
    stale: bool


class Refusal(msgspec.Struct):
    error: str


def _responses(schema: dict[str, Any], meanings: dict[str, str]) -> dict[str, Any]:
    content = {"application/json": {"schema": schema}}
    return {status: {"description": meaning, "content": content} for status, meaning in meanings.items()}


def _photos(item: dict[str, str], boxes: dict[str, Any]) -> dict[str, Any]:
    photos = {"type": "array", "items": item, "minItems": 1, "maxItems": MAX_PHOTOS}
    return {"schema": {"type": "object", "properties": {"photos": photos, "boxes": boxes}, "required": ["photos"]}}


def describe(needs_token: bool) -> dict[str, Any]:
    (answer, health, refusal), schemas = msgspec.json.schema_components(
        [Answer, Health, Refusal], ref_template="#/components/schemas/{name}"
    )
    guard = {"401": "The token is missing or wrong."} if needs_token else {"403": "The Host header is not a local one."}
    bodies = {
        "application/octet-stream": {"schema": BYTES | {"minLength": 1}},
        "multipart/form-data": _photos(BYTES, {"type": "string", "contentMediaType": "application/json"}),
        "application/json": _photos(BASE64, BOXES),
    }
    predict = {
        "summary": "Name each photo's class, or call it unknown.",
        "parameters": [
            {"name": "box", "in": "query", "description": BOX, "schema": {"type": "array", "items": {"type": "string"}}}
        ],
        "requestBody": {"required": True, "content": bodies},
        "responses": _responses(answer, {"200": 'A photo that is unreadable has the verdict "error".'})
        | _responses(refusal, REFUSALS | guard),
    }
    states = _responses(health, {"200": "It does.", "503": REFUSALS["500"]})
    text = {"description": "In Prometheus's text format.", "content": {"text/plain": {"schema": {"type": "string"}}}}
    metrics = {"summary": "Counts, times and drift.", "responses": {"200": text} | _responses(refusal, guard)}
    return {
        "openapi": "3.1.0",
        "info": {"title": "fobor", "version": __version__},
        "paths": {
            "/predict": {"post": predict},
            "/health": {"get": {"summary": "Whether it serves.", "responses": states, "security": []}},
            "/metrics": {"get": metrics},
        },
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}] if needs_token else [],
    }
