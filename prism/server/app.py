"""The routes."""

import asyncio
import time
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

import prism
from prism.protocol import CHAT, COMPLETIONS, EMBEDDINGS, Chunks, Json, Service
from prism.server import tokens
from prism.server.access import Access, Guard
from prism.server.desk import Desk
from prism.server.errors import Failure
from prism.server.metrics import Metrics

_TOKENIZER = {"/tokenize": tokens.tokenize, "/detokenize": tokens.detokenize}
_PAGE = {
    "/": ("index.html", "text/html"),
    "/chat.css": ("chat.css", "text/css"),
    "/chat.js": ("chat.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}
_PAGE_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def create_app(service: Service, access: Access, places: int) -> tuple[FastAPI, Desk]:
    app = FastAPI(openapi_url=None)
    model, metrics = service.model, Metrics(service)
    card = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "prism",
        "max_model_len": model.context,
    }

    async def answer(path: str, body: Json) -> Json | Chunks:
        if path in _TOKENIZER:
            return await asyncio.to_thread(_TOKENIZER[path], model, body)
        return await service.answer(path, body)

    desk = Desk(answer, places, metrics)
    for path in (CHAT, COMPLETIONS, EMBEDDINGS, *_TOKENIZER):
        app.add_route(path, desk, ["POST"])  # type: ignore[arg-type]
    for path in _PAGE:
        app.add_route(path, _page, ["GET"])

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Json:
        model.status()  # It raises if the engine has failed.
        return {"status": "ok"}

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Json:
        if name != service.name:
            raise HTTPException(404)
        return card

    @app.get("/tokenizer_info")
    async def describe_tokenizer() -> Json:
        return tokens.describe(model)

    @app.get("/metrics")
    async def report() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail.lower()}: {request.method} {request.scope['path']}"
        return Failure(error.status_code, message, headers=dict(error.headers or {})).response

    @app.exception_handler(prism.PrismError)
    async def give_up(request: Request, error: prism.PrismError) -> Response:
        return Failure(503, str(error)).response

    app.add_middleware(Guard, access, keyless_paths={"/health", *_PAGE})
    if access.origins:  # Outside the guard, since a browser's preflight request carries no key.
        origins = list(access.origins)
        app.add_middleware(CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"])
    return app, desk


async def _page(request: Request) -> Response:
    name, media_type = _PAGE[request.scope["path"]]
    path = Path(__file__).with_name("page") / name
    return FileResponse(path, headers=_PAGE_HEADERS, media_type=media_type)
