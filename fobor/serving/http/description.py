"""The endpoint's OpenAPI description."""

from typing import Any

import msgspec

from fobor.runtime.results import Result
from fobor.serving.http.uploads import MAX_PHOTOS
from fobor.system.version import __version__

BYTES = {"type": "string", "format": "binary"}
REFUSALS = {
    "400": "The request holds no photo or too many, or its form can't be read.",
    "408": "The body took too long to arrive.",
    "413": "The body is too large.",
    "503": "Too many photos are waiting. Try again after Retry-After seconds.",
}


def _json(description: str, **properties: Any) -> dict[str, Any]:
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def describe(needs_token: bool) -> dict[str, Any]:
    (results,), schemas = msgspec.json.schema_components([list[Result]], ref_template="#/components/schemas/{name}")
    guard = {"401": "The token is missing or wrong."} if needs_token else {"403": "The Host header is not a local one."}
    guarded, refused = (
        {status: _json(why, error={"type": "string"}) for status, why in table.items()} for table in (guard, REFUSALS)
    )
    files = {"type": "array", "items": BYTES, "minItems": 1, "maxItems": MAX_PHOTOS}
    form = {"type": "object", "properties": {"photos": files}, "required": ["photos"]}
    bodies = {"application/octet-stream": {"schema": BYTES | {"minLength": 1}}, "multipart/form-data": {"schema": form}}
    predict = {
        "summary": "Name each photo's class, or call it unknown.",
        "requestBody": {"required": True, "content": bodies},
        "responses": {
            "200": _json('A result for each photo, in order. One that is unreadable is an "error".', results=results),
            **refused,
            **guarded,
        },
    }
    health = {"summary": "Whether it serves.", "responses": {"200": _json("It does.", status={"const": "ok"})}}
    text = {"description": "In Prometheus's text format.", "content": {"text/plain": {"schema": {"type": "string"}}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "fobor", "version": __version__},
        "paths": {
            "/predict": {"post": predict},
            "/health": {"get": health | {"security": []}},
            "/metrics": {"get": {"summary": "Counts, times and drift.", "responses": {"200": text, **guarded}}},
        },
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}] if needs_token else [],
    }
