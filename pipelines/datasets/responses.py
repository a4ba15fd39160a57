"""Extract completions from the responses of OpenAI-compatible APIs, as OpenAI's and vLLM's batch runners write them."""

from typing import Any, NamedTuple

from ..errors import InputError
from .messages import Message, get_texts, normalize_message

RESPONSE_PATTERN = r"""(?s)^\s*(?:[\[{]|\w+\().*\b(finish_reason|incomplete_details)(['"]\s*:|=).*[\]})]\s*$"""
"""Matches a cell that contains a serialized OpenAI-compatible response, as JSON or as a Python repr."""
METADATA_PATTERN = (
    r'(?s)^\s*\{.*"((finish_reason|finishReason|stop_reason|done_reason)"\s*:|role"\s*:\s*"assistant").*\}\s*$'
)
"""Matches a JSON object with a finish reason or an assistant role, which must not be read as completion text."""


class Choice(NamedTuple):
    text: str | None
    """The completion's text, or None if it must be decoded from the token ids."""
    token_ids: Any = None
    prompt_token_ids: Any = None
    finish_reason: Any = None
    message: Message | None = None
    """The message, for the chat template to render, if it has reasoning or tool calls and no `token_ids`."""


def parse_response(response: Any) -> list[Choice] | None:
    """Return the choices of `response`, an empty list if the request failed, or None if it is not an API response."""
    match response:
        case {"status_code": int(status) | float(status)} if status >= 400:
            return []
        case {"status_code": _, "body": body} | {"custom_id": _, "response": body}:
            return [] if body is None else parse_response(body)
        case {"choices": list(choices)} if all(map(_is_choice, choices)):
            ordered = sorted(choices, key=lambda choice: choice.get("index") or 0)
            return [_parse_choice(choice, response.get("prompt_token_ids")) for choice in ordered]
        case {"object": "response", "output": items} if _is_object_list(items):
            return [_parse_output_items(items, response.get("status"))]
        case {"error": {"message": _}} | {"object": "error"}:
            return []
        case [_, *_] if all(map(_is_choice, response)):
            return parse_response({"choices": response})
    return [_parse_choice(response, None)] if _is_choice(response) else None


def _is_object_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _is_choice(value: Any) -> bool:
    match value:
        case {"message": dict()} | {"text": str()} if isinstance(value.get("message") or {}, dict):
            return ("finish_reason" in value or "index" in value) and isinstance(value.get("index", 0), int | float)
    return False


def _parse_choice(choice: dict[str, Any], prompt_token_ids: Any) -> Choice:
    token_ids, prompt_token_ids = choice.get("token_ids"), choice.get("prompt_token_ids") or prompt_token_ids
    source = choice.get("message") or {"content": choice.get("text")}
    content = source.get("content") or source.get("refusal") or ""
    message = normalize_message(source | {"role": "assistant", "content": content})[-1]
    message["content"] = "".join(get_texts(message))
    text = None if token_ids and "reasoning_content" in message else message["content"]
    is_structured = not token_ids and ("reasoning_content" in message or "tool_calls" in message)
    return Choice(text, token_ids, prompt_token_ids, choice.get("finish_reason"), message if is_structured else None)


def _parse_output_items(items: list[dict[str, Any]], status: Any) -> Choice:
    """Convert the `output` items of the Responses API to one choice. Reasoning summaries are ignored."""
    parts, calls = [], []
    for item in items:
        match item:
            case {"content": content} if content and not _is_object_list(content):
                raise InputError("the `content` of a response's output item must be a list of JSON objects")
            case {"type": "message", "content": list(content)}:
                parts += [{"type": "text", "text": part.get("text", part.get("refusal"))} for part in content]
            case {"type": "reasoning"}:
                parts += [{"type": "reasoning", "text": part.get("text")} for part in item.get("content") or ()]
            case {"type": "function_call"}:
                calls.append(item)
            case _:
                raise InputError(f"a response's output item of type {item.get('type')!r} is not supported")
    return _parse_choice({"message": {"content": parts, "tool_calls": calls}, "finish_reason": status}, None)
