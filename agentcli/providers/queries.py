"""Requests that do not stream: embeddings, the list of models, and what Ollama has loaded."""

import asyncio
import json
import math
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager
from itertools import count
from typing import Any

from agentcli.core.errors import UsageError
from agentcli.core.messages import Json, encode, to_json
from agentcli.providers.connection import Connection
from agentcli.providers.endpoint import Endpoint
from agentcli.providers.failures import PARSE_ERRORS, Failure, body_failure, unreadable
from agentcli.providers.gemini import model_path
from agentcli.providers.wire import require_str

_RETRIES = 2
_MAX_MODELS = 100_000
_MAX_PAGES = 1000
_BATCH = 64  # within every provider's limit on the texts in one request
_CONTEXT_KEYS = (
    "context_length",
    "context_window",
    "max_context_length",
    "max_model_len",
    "max_input_tokens",
    "inputTokenLimit",
)


async def embed(endpoint: Endpoint, texts: Sequence[str]) -> list[list[float]]:
    await asyncio.to_thread(endpoint.load_key)
    if endpoint.quirks.is_vertex:
        raise UsageError(f"{endpoint.name}: embeddings on Vertex AI are not supported; name another provider")
    if endpoint.api == "anthropic":
        raise UsageError(f"{endpoint.name}: Anthropic's protocol has no embeddings; name another provider")
    batches = (texts[start : start + _BATCH] for start in range(0, len(texts), _BATCH))
    async with aclosing(Connection(endpoint)) as connection:
        return [vector for batch in batches for vector in await _embed_batch(connection, batch)]


async def _embed_batch(connection: Connection, texts: Sequence[str]) -> list[list[float]]:
    endpoint = connection.endpoint
    body: Json
    if endpoint.api == "gemini":
        path = model_path(endpoint.model)
        requests = [{"model": path[1:], "content": {"parts": [{"text": text}]}} for text in texts]
        url, body = endpoint.url(f"{path}:batchEmbedContents"), {"requests": requests}
    else:
        url, body = endpoint.url("/embeddings"), {"model": endpoint.model, "input": texts}
    async with _fetch_json(connection, url, body) as answer:
        if endpoint.api == "gemini":
            vectors = [item["values"] for item in answer["embeddings"]]
        else:
            vectors = [item["embedding"] for item in sorted(answer["data"], key=lambda i: i.get("index", 0))]
        if len(vectors) != len(texts) or not all(each and all(map(math.isfinite, each)) for each in vectors):
            raise Failure(f"did not give one vector for each of {len(texts)} texts", fix="Check the model.")
    return vectors


async def list_models(endpoint: Endpoint, retries: int = _RETRIES) -> list[Json]:
    await asyncio.to_thread(endpoint.load_key)
    found: dict[str, Json] = {}
    page: dict[str, str] | None = {}
    async with aclosing(Connection(endpoint)) as connection:
        for pages in count():
            if page is None:
                break
            if pages == _MAX_PAGES:
                raise Failure("lists models without end", fix="Check the base URL.").error(endpoint)
            async with _fetch_json(connection, endpoint.url("/models", **page), retries=retries) as answer:
                known = len(found)
                for model in _parse_models(answer, endpoint.provider):
                    found[model["id"]] = model
                    if len(found) > _MAX_MODELS:
                        raise Failure(f"lists more than {_MAX_MODELS:,} models", fix="Check the base URL.")
                page = _next_page(answer) if len(found) > known else None
    return [found[name] for name in sorted(found)]


async def ollama_window(endpoint: Endpoint) -> int | None:
    """Asks Ollama for a model's window. That is set as the model is loaded, which a request with no prompt does."""
    base, name = endpoint.base_url, endpoint.model.lower()
    root = base.path.rstrip("/").removesuffix("/v1")
    loaded, load = (base._replace(path=f"{root}/api/{path}").geturl() for path in ("ps", "generate"))
    async with aclosing(Connection(endpoint)) as connection:
        for must_load in (False, True):
            if must_load:
                async with _fetch_json(
                    connection, load, {"model": endpoint.model, "stream": False}, retries=0
                ):
                    pass
            async with _fetch_json(connection, loaded, retries=0) as answer:
                for model in answer["models"] or ():
                    if model["name"].lower() in (name, f"{name}:latest"):
                        return int(model.get("context_length") or 0) or None
    return None


def model_entry(provider: str, name: str, context_tokens: int | None) -> Json:
    return {"model": f"{provider}/{name}", "provider": provider, "id": name, "contextTokens": context_tokens}


def _parse_models(answer: Any, provider: str) -> Iterator[Json]:
    # Together answers with a bare list, and Ollama with null when it has no models.
    items = answer if isinstance(answer, list) else answer["data" if "data" in answer else "models"]
    for item in items or ():
        name = require_str(item.get("id") or item["name"].removeprefix("models/"))
        context = next(filter(None, map(item.get, _CONTEXT_KEYS)), None)
        yield model_entry(provider, name, context and int(context))


def _next_page(answer: Any) -> dict[str, str] | None:
    if isinstance(answer, dict) and answer.get("nextPageToken"):
        return {"pageToken": answer["nextPageToken"]}
    if isinstance(answer, dict) and answer.get("has_more"):
        return {"after_id": answer["last_id"]}
    return None


@asynccontextmanager
async def _fetch_json(
    connection: Connection, url: str, body: Json | None = None, retries: int = _RETRIES
) -> AsyncIterator[Any]:
    """Yields the parsed response, after retries. Errors in reading it become a `ProviderError` too."""
    endpoint, content = connection.endpoint, b""
    try:
        for attempt in count():
            key = endpoint.key.value
            try:
                chunks = connection.send(url, endpoint.all_headers(), encode(to_json(body)) if body else None)
                answer = json.loads(content := b"".join([chunk async for chunk in chunks]))
                if isinstance(answer, dict) and answer.get("error"):
                    raise body_failure(answer["error"])
                break
            except Failure as failure:
                if failure.status == 401 and not attempt and await asyncio.to_thread(endpoint.key.renew, key):
                    continue
                if attempt >= retries or (delay := failure.delay(attempt)) is None:
                    raise
                await asyncio.sleep(delay)
        yield answer
    except Failure as failure:
        failure.fix = failure.fix or ("Try again in a moment." if failure.retry else "")
        raise failure.error(endpoint) from None
    except PARSE_ERRORS:
        raise unreadable(content, endpoint).error(endpoint) from None
