"""Normalize OpenAI, Anthropic and ShareGPT messages to the format of transformers' chat templates.

A normalized message has `role` and `content` (a string or a list of text parts). An assistant message may have
`reasoning_content` and `tool_calls`, and a tool message `name` and `tool_call_id`.
"""

import json
from typing import Any, TypeGuard

from ..errors import InputError

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
CONVERSATION_PATTERN = (
    r"""(?s)^\s*\[\s*\{.*['"](role|from)['"]\s*:\s*['"](system|developer|user|human|assistant|gpt)['"]"""
)
"""Matches a list of messages that was serialized into a text cell."""

_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_SYNONYMS = {
    "human": "user",
    **dict.fromkeys(("gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("function", "ipython", "observation"), "tool"),
}
_TOOL_KEYS = ("name", "tool_call_id")
_KNOWN_KEYS = {"role", "from", "content", "value", "refusal", "tool_calls", "function_call", *REASONING_KEYS}
_FORMAT_ERROR = (
    f"a conversation is a list of messages in JSON, each with a `content` and one of {', '.join(_ROLES)} as `role`"
)


def parse_conversation(cell: str) -> tuple[list[Message], set[str]]:
    """Return the normalized messages of a JSON cell, and the message keys that normalization discarded."""
    messages = parse_json(cell)
    if not (isinstance(messages, list) and messages and all(isinstance(message, dict) for message in messages)):
        raise InputError(_FORMAT_ERROR)
    normalized, ignored_keys = [], set()
    for message in messages:
        normalized += normalize_message(message)
        ignored_keys |= {key for key, value in message.items() if value} - _KNOWN_KEYS - set(normalized[-1])
    return normalized, ignored_keys


def parse_json(value: Any) -> Any:
    """Return `value` decoded as JSON, or unchanged if it is not a string of valid JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError, RecursionError:
        return value


def get_texts(message: Message) -> list[str]:
    content = message["content"]
    return [content] if isinstance(content, str) else [part["text"] for part in content]


def normalize_message(source: Message) -> list[Message]:
    """Return one message, preceded by a tool message for each of its `tool_result` parts."""
    source = {key: value for key, value in source.items() if value is not None}
    speaker = str(source.get("role", source.get("from")))
    if (role := _ROLE_SYNONYMS.get(speaker, speaker)) not in _ROLES:
        raise InputError(_FORMAT_ERROR)
    content = source.get("content", source.get("value", source.get("refusal")))
    reasoning = [source[key] for key in REASONING_KEYS if source.get(key) and source[key] is not True][:1]
    calls = parse_json(source.get("tool_calls") or source.get("function_call") or [])
    if speaker == "function_call":
        content, calls = "", parse_json(content)
    calls, tool_results = calls if isinstance(calls, list) else [calls], []

    if role == "tool" and isinstance(content, dict | list | int | float) and not _is_part_list(content):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list) and _is_part_list(content):
        parts, content = content, []
        for part in parts:
            match part:
                case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                    content.append({"type": "text", "text": text})
                case {"type": "thinking" | "reasoning"}:
                    reasoning.append(part.get("thinking", part.get("text")))
                case {"type": "tool_use"}:
                    calls.append({**part, "arguments": part.get("input")})
                case {"type": "tool_result"}:
                    result = {"content": part.get("content") or "", "tool_call_id": part.get("tool_use_id")}
                    tool_results += normalize_message({"role": "tool", **result})
                case _:
                    raise InputError(f"a content part of type {part['type']!r} has no text; only text is supported")
    if content in (None, []) and tool_results:
        return tool_results
    if content in (None, []) and (reasoning or calls):
        content = ""
    if not (isinstance(content, str) or _is_part_list(content)):
        raise InputError(_FORMAT_ERROR)
    if not all(isinstance(text, str) for text in reasoning):
        raise InputError("a message's reasoning must be a string")
    if (reasoning or calls) and role != "assistant":
        raise InputError(f"a {role} message has reasoning or tool calls; only assistant messages may")
    if source.get("tool_responses"):
        raise InputError("`tool_responses` is not supported; write each response as a message with the role tool")

    optional = {"reasoning_content": "\n".join(reasoning), "tool_calls": list(map(_normalize_tool_call, calls))}
    optional |= {key: source.get(key) for key in _TOOL_KEYS if role == "tool"}
    return [*tool_results, {"role": role, "content": content} | {key: v for key, v in optional.items() if v}]


def _is_part_list(content: Any) -> TypeGuard[list[Any]]:
    return isinstance(content, list) and bool(content) and all(isinstance(p, dict) and "type" in p for p in content)


def _normalize_tool_call(call: Any) -> dict[str, Any]:
    """Return the call in OpenAI's format, with `arguments` decoded from JSON if possible, as templates expect."""
    function = call.get("function") or call if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise InputError("a tool call must be an object with a function's `name` and `arguments`")
    arguments = function.get("arguments") or function.get("parameters") or {}
    if isinstance(parsed := parse_json(arguments), dict):
        arguments = parsed
    elif not isinstance(arguments, str):
        raise InputError(f"the `arguments` of the tool call {function['name']!r} must be a JSON object")
    identifier = {"id": call["id"]} if call.get("id") else {}
    return identifier | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
