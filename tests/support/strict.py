"""Why each protocol's real servers would refuse a request, if they would."""

import json
import re
from hashlib import sha256
from itertools import pairwise


def _has_lookaround(body):
    sent = json.dumps([body.get(key) for key in ("tools", "text", "response_format")])
    return re.search(r"\(\?<?[=!]", sent)


def chat_fault(body):
    if _has_lookaround(body):
        return "regex lookaround is not supported"
    if not body.get("model") or body.get("stream") is not True or not body.get("messages"):
        return "model, stream and messages are required"
    if body.get("tools") == [] or ("tool_choice" in body and "tools" not in body):
        return "tools must not be empty, and tool_choice needs tools"
    waiting = set()
    for message in body["messages"]:
        if message["role"] == "tool":
            if message["tool_call_id"] not in waiting:
                return "a tool result without its call"
            waiting.remove(message["tool_call_id"])
            continue
        if waiting:
            break
        if not message.get("content") and not message.get("tool_calls"):
            return "an empty message"
        for tool_call in message.get("tool_calls", []):
            json.loads(tool_call["function"]["arguments"])
            waiting.add(tool_call["id"])
    if waiting:
        return "a tool call without its result"
    return "the last message is the assistant's" if body["messages"][-1]["role"] == "assistant" else None


def responses_fault(body):
    if _has_lookaround(body):
        return "regex lookaround is not supported"
    if body.get("stream") is not True or body.get("store") is not False or not body.get("input"):
        return "stream, store and input are required"
    waiting = []
    for item, following in pairwise([*body["input"], {}]):
        kind = item.get("type", "message")
        if kind == "reasoning" and not (item.get("encrypted_content") or item.get("content")):
            return "a reasoning item that is not stored"
        if kind == "reasoning" and not following.get("id"):
            return "a reasoning item without its following item"
        if kind == "web_search_call" and {"type": "web_search"} not in body.get("tools", ()):
            return "a search without the search tool"
        if kind == "function_call":
            waiting.append(item["call_id"])
        elif kind == "function_call_output":
            if item["call_id"] not in waiting:
                return "a tool result without its call"
            waiting.remove(item["call_id"])
        elif kind == "message" and (not item["content"] or (waiting and item["role"] != "assistant")):
            return "an empty message, or one before a call's result"
    return "a tool call without its result" if waiting else None


def anthropic_signature(body, earlier_messages):
    """Covers everything that was sent before the thinking, as on the newer Claude models."""
    sent = json.dumps([body.get("system"), body.get("tools"), earlier_messages])
    return sha256(re.sub(r', "cache_control": {.*?}', "", sent).encode()).hexdigest()  # a breakpoint may move


def _anthropic_search_fault(body):
    names = [tool["name"] for tool in body.get("tools", ())]
    if len(names) != len(set(names)):
        return "tool names must be unique"
    waiting, found = set(), set()
    for message in body["messages"]:
        for block in message["content"]:
            if waiting and message["role"] == "user" and block["type"] != "tool_result":
                return "a search without its result"
            if block["type"] == "server_tool_use":
                if block["name"] not in names:
                    return "a search without the search tool"
                waiting.add(block["id"])
            elif block["type"] == "web_search_tool_result":
                if block["tool_use_id"] not in waiting:
                    return "a search result without its search"
                waiting.remove(block["tool_use_id"])
                found |= {page["url"] for page in block["content"] if isinstance(page, dict)}
            elif any(citation["url"] not in found for citation in block.get("citations", ())):
                return "a citation without its search result"
    return None


def anthropic_fault(body):
    if body.get("stream") is not True or not body.get("max_tokens"):
        return "stream and max_tokens are required"
    messages = body["messages"]
    roles = [message["role"] for message in messages]
    is_paused = any(block["type"] == "server_tool_use" for block in messages[-1]["content"])
    if roles != ["user", "assistant"] * (len(messages) // 2) + ["user"] * (not is_paused):
        return "roles must alternate, from the user to the user"
    if json.dumps(body).count('"cache_control"') > 4:
        return "more than four cache breakpoints"
    if fault := _anthropic_search_fault(body):
        return fault
    waiting, used = [], set()
    for index, message in enumerate(messages):
        blocks = message["content"]
        if not blocks or any(block["type"] == "text" and not block["text"].strip() for block in blocks):
            return "empty content"
        answered = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        if sorted(answered) != sorted(waiting) or any("tool_use_id" not in b for b in blocks[: len(waiting)]):
            return "each call's result must open the next message"
        calls = [block for block in blocks if block["type"] == "tool_use"]
        waiting = [call["id"] for call in calls]
        for call in calls:
            if call["id"] in used or not re.fullmatch(r"[\w-]+", call["id"] + call["name"], re.ASCII):
                return "a repeated or illegal id or name"
            used.add(call["id"])
        for block in blocks:
            if block["type"] == "thinking" and block["signature"] != anthropic_signature(
                body, messages[:index]
            ):
                return "a thinking block that is bound to a different conversation"
    return None


def gemini_fault(body):
    turns = body["contents"]
    if [turn["role"] for turn in turns] != ["user", "model"] * (len(turns) // 2) + ["user"]:
        return "roles must alternate, from the user to the user"
    tools = {kind for tool in body.get("tools", ()) for kind in tool}
    shows_searches = body.get("toolConfig", {}).get("includeServerSideToolInvocations")
    if tools >= {"googleSearch", "functionDeclarations"} and not shows_searches:
        return "built-in tools beside functions need includeServerSideToolInvocations"
    waiting = []
    for turn in turns:
        parts = turn["parts"]
        if not parts or any(part == {"text": ""} for part in parts):
            return "empty content"
        if "googleSearch" not in tools and any("toolCall" in part for part in parts):
            return "a search without the search tool"
        if any(part.get("inlineData", {}).get("mimeType") == "image/gif" for part in parts):
            return "Unsupported MIME type: image/gif"
        responses = [part["functionResponse"] for part in parts if "functionResponse" in part]
        if '"$ref":' in json.dumps(responses):
            return "The referenced name in function_response.response does not match to a display_name"
        if [(each["name"], each.get("id")) for each in responses] != waiting or (
            waiting and parts[len(waiting) :]
        ):
            return "the turn after calls must hold their results, in order, and nothing else"
        calls = [part for part in parts if "functionCall" in part]
        if calls and "thoughtSignature" not in calls[0]:
            return "a first call without a signature"
        waiting = [(call["functionCall"]["name"], call["functionCall"].get("id")) for call in calls]
    return None


# By the end of a request's path.
PROTOCOLS = {
    "/chat/completions": ("openai-chat", chat_fault),
    "/responses": ("openai-responses", responses_fault),
    "/messages": ("anthropic", anthropic_fault),
    ":streamRawPredict": ("anthropic", anthropic_fault),
    ":streamGenerateContent": ("gemini", gemini_fault),
}
