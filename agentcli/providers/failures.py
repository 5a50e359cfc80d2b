"""Classifies failed requests: whether to retry, how long to wait, and what to tell the user."""

import json
import random
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from agentcli.core.errors import ContextOverflow, ProviderError, RefusedAttachment
from agentcli.core.messages import to_json
from agentcli.providers.endpoint import Endpoint

MAX_ERROR_BYTES = 64 << 10
_MAX_WAIT = 120.0
_MAX_DETAIL_CHARS = 400

# Servers have no common code for these failures, so they are recognised by their words, in lower case.
_OVERFLOW = "|".join(
    [
        "context[_ ](length|window)[_ ]exceeded|exceed_context_size_error|context size has been exceeded",
        r"(exceed(s|ed)?|(longer|greater|larger) than) [\w' ]{0,30}(context (window|length|limit|size)|model.len)",
        "max(imum)? (context|prompt|input) (length|limit|size)|context window exceeds",
        "(prompt|input)( is)? too long|prompt exceeds max|reduce the length|range of input length",
        "(input|prompt) token.{0,40}exceed|exceeded model token limit|more than max tokens allowed",
        "too many input tokens|prompt has too many tokens|request payload size exceeds",
        r"maximum allowed input length|current length is \d+ while limit|`inputs` tokens \+ `max_new_tokens`",
    ]
)
_OVER_RATE_LIMIT = "request too large"  # it exceeds a whole minute's allowance, so no wait will help
_RATE_LIMIT = "rate[_ ]limit|too[_ ]many[_ ]requests|resource_exhausted"
_NO_CREDIT = (
    "insufficient_quota|insufficient (balance|credits)|credit balance is too low|billing_error"
    '|"quotaid":"[^"]*perday'
)
_BAD_KEY = "api_key_invalid|authentication_error|incorrect api key"  # Gemini and xAI report it as a 400
_STALE_REASONING = (
    "invalid_encrypted_content|invalid `(signature|data|encrypted_[a-z]+)` in `|corrupted thought signature"
    "|blocks in the latest assistant message cannot be modified|corresponding `?(web_search|server_tool_use)"
    "|search result for citation|item with id '(rs|ws)_|provided without its required"
)
_BAD_FILE = r"image|multimodal|\bvision\b|\bpdf\b|file_data|mime|content must be a string|content\.type"
_NO_VISION = "image input"  # llama.cpp and Ollama report it as a 500
_TRANSIENT = f"overloaded|server_error|timeout_error|network_error|{_RATE_LIMIT}"
_WAIT_HINT = r"""(?:(?:try again|retry) (?:in|after) |"retrydelay":")((?:[\d.]{1,12} ?[a-z]{1,12} ?){1,3})"""
_WAIT_PIECE = r"(\d+(?:\.\d+)?) ?(ms|milli|s|m(?!o)|h)"
_SECONDS = {"ms": 0.001, "milli": 0.001, "s": 1, "m": 60, "h": 3600}

# Failures that need a changed request, because the same one would fail again.
Cause = Literal["overflow", "bad-call", "bad-file", "stale-reasoning", "no-workspace"]
_ERROR_TYPES = {"overflow": ContextOverflow, "bad-file": RefusedAttachment}
# What reading JSON of an unexpected shape can raise.
PARSE_ERRORS = (ValueError, TypeError, AttributeError, LookupError, OverflowError, RecursionError)


@dataclass(eq=False)
class Failure(Exception):
    """One failed attempt at a request."""

    what: str  # completes a sentence that starts with the model's name
    detail: str = ""  # the server's own text, which may echo the key
    fix: str = ""
    retry: bool = False
    retry_after: float | None = None  # seconds, if the server asked for a wait
    status: int = 0
    cause: Cause | None = None
    param: str = ""  # the field of the request that the server objects to, if it names one

    def __post_init__(self) -> None:
        super().__init__(self.what)  # keeps `detail` out of tracebacks

    def delay(self, attempt: int) -> float | None:
        """Returns the seconds to wait before a retry, or None for no retry. `attempt` counts from 0."""
        if not self.retry:
            return None
        if self.retry_after is not None:
            return self.retry_after if self.retry_after <= _MAX_WAIT else None
        return 0.5 * 2.0 ** min(attempt, 4) * random.uniform(0.75, 1)

    def summary(self, endpoint: Endpoint) -> str:
        """Describes the failure in one line, with keys and control characters removed."""
        detail = self.detail
        # A header's last word is also redacted by itself, because it is the token in "Bearer TOKEN".
        headers = [text for value in endpoint.headers.values() for text in (value, value.rpartition(" ")[2])]
        for secret in filter(None, [endpoint.key.value, endpoint.base_url.password, *headers]):
            # A short placeholder key, such as "x" or "ollama", is redacted only as a whole word.
            pattern = re.escape(secret) if len(secret) >= 8 else rf"\b{re.escape(secret)}\b"
            detail = re.sub(pattern, "[key]", detail)
        detail = " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", detail).split())
        if len(detail) > _MAX_DETAIL_CHARS:
            detail = detail[:_MAX_DETAIL_CHARS] + "…"
        return f"{endpoint.name} {self.what}{': ' if detail else ''}{detail}"

    def error(self, endpoint: Endpoint) -> ProviderError:
        kind = _ERROR_TYPES.get(self.cause or "", ProviderError)
        error = kind(f"{self.summary(endpoint)}\n{self.fix or self._default_fix(endpoint)}".strip())
        error.is_about_account = self.status in (401, 402) or self.cause == "no-workspace"
        if self.retry and self.cause is None:
            error.is_temporary, error.retry_after = True, self.retry_after
        return error

    def _default_fix(self, endpoint: Endpoint) -> str:
        if self.cause == "no-workspace":
            header = 'headers = { anthropic-workspace-id = "wrkspc_…" }'
            return f"Name the key's workspace in the config, under [providers.{endpoint.provider}]: {header}"
        if self.status in (401, 403):
            if (key := endpoint.key).value:
                return f"Check the key {key.origin}, and that it may use this model."
            if endpoint.headers:
                return "Check the key in your headers."
            if key.variable:
                return f"No key was sent; set {key.variable}."
            return f"No key was sent; name its variable in providers.{endpoint.provider}.api_key_env."
        if self.status in (404, 405):
            return f"Check the model's name and the base URL, {endpoint.address} (most end in /v1)."
        if 300 <= self.status < 400:
            return f"Redirects are not followed; replace the base URL, {endpoint.address}, with the new one."
        if self.retry and self.retry_after is not None and self.retry_after > _MAX_WAIT:
            return f"It asks for a wait of {self.retry_after:.0f}s; try again then."
        return "Try again in a moment, or raise --max-retries." if self.retry else ""


def http_failure(status: int, headers: Mapping[str, str], body: bytes) -> Failure:
    """Builds the failure for an HTTP error status."""
    failure = _classify(f"answered HTTP {status}", _parse_body(body), status)
    if (should_retry := headers.get("x-should-retry")) in ("true", "false") and not failure.cause:
        failure.retry = should_retry == "true"
    if (wait := _retry_after(headers)) is not None:
        failure.retry_after = wait
    return failure


def body_failure(error: Any) -> Failure:
    """Builds the failure for an error in the body of a successful response."""
    codes = [error.get("status_code"), error.get("code")] if isinstance(error, dict) else []
    return _classify("reported an error", error, next((code for code in codes if isinstance(code, int)), 0))


def not_a_stream(body: bytes, endpoint: Endpoint) -> Failure:
    """Builds the failure for a successful response that held no SSE event."""
    content = _parse_body(body)
    if isinstance(content, list) and content:  # Gemini wraps errors in an array
        content = content[0]
    if isinstance(content, dict) and content.get("error"):
        return body_failure(content["error"])
    if not body.strip() or body.lstrip().startswith((b":", b"data:", b"event:")):
        fix = "Try again; some servers do this when the conversation outgrows the model's context."
        return Failure("sent an empty response", fix=fix, retry=True)
    fix = f"Check the base URL, {endpoint.address} (most end in /v1), and that the server can stream."
    return Failure("did not answer with an event stream", _error_message(content), fix=fix)


def unreadable(body: bytes, endpoint: Endpoint) -> Failure:
    """Builds the failure for a successful response that is not the expected JSON."""
    fix = f"Check the base URL, {endpoint.address} (most end in /v1)."
    return Failure("gave an answer that cannot be read", _error_message(_parse_body(body)), fix=fix)


def _classify(what: str, error: Any, status: int) -> Failure:
    failure = Failure(what, _error_message(error)[:MAX_ERROR_BYTES], status=status)
    text = to_json(error)[:MAX_ERROR_BYTES].lower()
    if param := re.search(r'"param":"([^"]+)', text):
        failure.param = param[1]
    is_rate_limit = status == 429 or re.search(_RATE_LIMIT, text)
    # The body outranks the status: llama.cpp reports overflow as a 500, and OpenAI no credit as a 429.
    if is_rate_limit and _OVER_RATE_LIMIT in text:
        failure.cause = "overflow"
        failure.fix = (
            "The request exceeds the account's rate limit; start a new thread or lower --max-tokens."
        )
    elif status == 413 or (not is_rate_limit and re.search(_OVERFLOW, text)):
        failure.cause = "overflow"
        failure.fix = "The conversation outgrew the model's context; start a new thread or use a larger one."
    elif status == 402 or re.search(_NO_CREDIT, text):
        failure.status = 402
        failure.fix = "The account is out of credit or quota; top it up or choose another model."
    elif "anthropic-workspace-id" in text:
        failure.cause = "no-workspace"
    elif status in (401, 403) or re.search(_BAD_KEY, text):
        failure.status = 401
    elif re.search(_STALE_REASONING, text):
        failure.cause = "stale-reasoning"
    elif _NO_VISION in text and not is_rate_limit:
        failure.cause = "bad-file"
    elif "tool_use_failed" in text:  # Groq rejected its own model's tool call
        failure.cause, failure.retry = "bad-call", True
    elif "function tools with reasoning_effort" in text:
        failure.fix = 'Set api = "openai-responses" for this provider, or reasoning_effort = "none".'
    elif "--enable-auto-tool-choice" in text:
        failure.fix = "Restart vLLM with --enable-auto-tool-choice and the model's --tool-call-parser."
    else:
        # Inside a stream there is no status, and `api_error` is Anthropic's word for a 500.
        transient = re.search(_TRANSIENT if status else f'{_TRANSIENT}|"api_error"', text)
        failure.retry_after = _wait_in_text(text)
        asks_to_wait = not status and failure.retry_after is not None
        failure.retry = status in (408, 409, 429) or status >= 500 or bool(transient) or asks_to_wait
        if not failure.retry and re.search(_BAD_FILE, failure.detail.lower()):
            failure.cause = "bad-file"
    return failure


def _wait_in_text(text: str) -> float | None:
    """Returns the longest wait that an error asks for, as in "try again in 1m9.1s" or Google's `retryDelay`."""
    hints = filter(None, (re.findall(_WAIT_PIECE, hint) for hint in re.findall(_WAIT_HINT, text)))
    return max((sum(float(n) * _SECONDS[unit] for n, unit in hint) for hint in hints), default=None)


def _parse_body(body: bytes) -> Any:
    text = body.decode(errors="replace").strip()
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _error_message(error: Any) -> str:
    """Extracts the message from any shape of error. For an HTML page, that is its title."""
    if isinstance(error, list):
        return "; ".join(map(_error_message, error))
    if isinstance(error, dict):
        inner = next(filter(None, map(error.get, ["message", "error", "detail"])), None)
        # OpenRouter's own message is "Provider returned error"; the cause is the upstream's.
        upstream = error["metadata"].get("raw") if isinstance(error.get("metadata"), dict) else None
        return ": ".join(map(_error_message, filter(None, [inner, upstream]))) or to_json(error)
    text = "" if error is None else str(error)
    if re.search(r"(?i)<(!doctype|html|head|body|title|h1)\b", text):
        title = re.search(r"(?i)<title[^<>]*>([^<]+)<", text)
        return f"a web page titled {title[1].strip()!r}" if title else "a web page"
    return text


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "")):
            return float(value) * unit
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time())
    return None
