"""Render conversations with a model's chat template, and check that the output contains all their content."""

import datetime
import inspect
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from jinja2 import TemplateError

from ...store.reasoning import OPENING_TAG
from ..answers.reasoning import opens_reasoning
from ..errors import InputError
from .chat_fields import Field, list_fields, locate_fields, split_reasoning
from .messages import REASONING_KEYS, Message, get_texts

Kwargs = Mapping[str, Any]

_USER_MESSAGE = {"role": "user", "content": "?"}
_CONTENT_WITH_TOOL_CALLS = "the content of messages that have tool calls"
_RENDER_HINT = "pass the rendered conversation as plain text"
_SERIALIZED_PART = re.compile(r"""['"]type['"]: ['"]text['"]""")


class Span(NamedTuple):
    """The character range of a field in the rendered text."""

    role: str
    start: int
    end: int
    field: Field | None = None  # None for a prefill.

    @property
    def is_tool_call(self) -> bool:
        return self.field is not None and self.field.key == "tool_calls"


class Rendering(NamedTuple):
    text: str
    spans: list[Span]
    dropped: frozenset[str]
    """Descriptions of the input that the template omits, which cause a warning instead of an error."""


class ChatTemplate:
    """The chat template of a transformers tokenizer, with the current date fixed at `date`."""

    def __init__(self, tokenizer: Any, date: str, special_tokens: set[int]) -> None:
        self._tokenizer, self._date, self._special_tokens = tokenizer, date, special_tokens
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved_kwargs = {*parameters, "messages"} - {"tools", "documents"}

    def render(self, messages: list[Message], kwargs: Kwargs, prefill: str | None = None) -> Rendering:
        """Render up to the end of a final assistant message, or else with the generation prompt and `prefill`.

        Raises InputError if the template rejects the conversation or cannot render a part of it.
        """
        if reserved := sorted(self._reserved_kwargs.intersection(kwargs)):
            raise InputError(f"chat_template_kwargs cannot set {reserved[0]!r}, which is not a template variable")
        messages = self._join_unsupported_parts(messages, kwargs)
        text, fields = self._apply_template(messages, kwargs), list_fields(messages)
        ranges = locate_fields(messages, fields, text, partial(self._apply_template, kwargs=kwargs))
        dropped = self._check_kwargs(messages, kwargs, text)
        spans, final_ends = [], []
        for field, field_range in zip(fields, ranges, strict=True):
            if field_range is None:
                dropped.add(self._check_dropped_field(messages, field, kwargs))
                continue
            spans.append(Span(field.role, *field_range, field))
            if field.message_index == len(messages) - 1 and messages[-1]["role"] == "assistant":
                if "".join(field.text.split()) not in "".join(text[slice(*field_range)].split()):
                    raise InputError(f"the model's chat template alters the last message; {_RENDER_HINT}")
                spans[-1] = spans[-1]._replace(end=self._find_end(text, spans[-1]))
                final_ends.append(spans[-1].end)
        if final_ends:
            text = text[: max(final_ends)]
        elif prefill:
            text, prefill_spans = self._append_prefill(text, messages, kwargs, prefill)
            spans += prefill_spans
        return Rendering(text, spans, frozenset(dropped))

    def render_completion(self, message: Message, kwargs: Kwargs) -> tuple[str, int] | None:
        """Return an assistant message as the model generates it, and the length of its text before any tool call.

        Returns None if the template cannot render it after its generation prompt.
        """
        try:
            prompt = self._apply_template([_USER_MESSAGE], kwargs)
            text, spans, dropped = self.render([_USER_MESSAGE, message], kwargs)
        except InputError:
            return None
        if not text.startswith(prompt) or _CONTENT_WITH_TOOL_CALLS in dropped:
            return None
        call_start = min((span.start for span in spans if span.is_tool_call), default=len(text))
        end = max(span.end for span in spans if span.end <= call_start)
        return text[len(prompt) :], max(end - len(prompt), 0)

    def writes_start_token(self) -> bool:
        """Return whether the template starts a sequence with `bos_token`, and does not mark roles with it."""
        token, messages = self._tokenizer.bos_token, [_USER_MESSAGE]
        # A literal BOS may be a role marker, so check that it occurs once in three messages. A template that uses the
        # `bos_token` variable is tested on one message, because Llama 2 repeats it in each exchange.
        if "bos_token" not in self._get_source({}):
            messages = [_USER_MESSAGE, {"role": "assistant", "content": "?"}, _USER_MESSAGE]
        try:
            text = self._apply_template(messages, {})
        except InputError:
            return False
        if not token or not text.lstrip().startswith(token):
            return False
        return text.count(token) == 1 or token == self._tokenizer.eos_token

    def _get_source(self, kwargs: Kwargs) -> str:
        return self._tokenizer.get_chat_template(tools=kwargs.get("tools"))

    def _apply_template(self, messages: list[Message], kwargs: Kwargs) -> str:
        # Copy the reasoning to each of `REASONING_KEYS`, since the key that a template reads depends on the model.
        expanded = [
            message | {key: message["reasoning_content"] for key in REASONING_KEYS if "reasoning_content" in message}
            for message in messages
        ]
        try:
            return self._tokenizer.apply_chat_template(
                expanded,
                tokenize=False,
                add_generation_prompt=messages[-1]["role"] != "assistant",
                chat_template=_bind_date(self._get_source(kwargs), self._date),
                **kwargs,
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise InputError(f"the model's chat template rejects this conversation ({error})") from None

    def _join_unsupported_parts(self, messages: list[Message], kwargs: Kwargs) -> list[Message]:
        """Join each list of content parts into a string if the template rejects, drops or serializes such lists."""
        texts = [text for message in messages if isinstance(message["content"], list) for text in get_texts(message)]
        if not texts:
            return messages
        joined = [message | {"content": "\n".join(get_texts(message))} for message in messages]
        try:
            output = self._apply_template(messages, kwargs)
        except InputError:
            return joined
        reference = self._apply_template(joined, kwargs)
        is_complete = all(output.count(text) >= reference.count(text) for text in filter(None, map(str.strip, texts)))
        return messages if is_complete and not _SERIALIZED_PART.search(output) else joined

    def _check_kwargs(self, messages: list[Message], kwargs: Kwargs, text: str) -> set[str]:
        if kwargs.get("tools") and text == self._apply_template(messages, {**kwargs, "tools": None}):
            raise InputError("the model's chat template does not render `tools`; remove them or use another model")
        unused_keys = (key for key in kwargs if not re.search(rf"\b{re.escape(key)}\b", self._get_source(kwargs)))
        return {f"the chat_template_kwargs key {key!r}" for key in unused_keys}

    def _check_dropped_field(self, messages: list[Message], field: Field, kwargs: Kwargs) -> str:
        """Return a description of the omitted `field` for a warning. Raise InputError if it must not be omitted."""
        message, is_last = messages[field.message_index], field.message_index == len(messages) - 1
        location = f"message {field.message_index + 1} ({message['role']})"
        if field.key == "tool_calls":
            raise InputError(f"the model's chat template omits a tool call of {location}")
        if field.role == "reasoning":
            reads_reasoning = re.search(rf"""[.'"]({"|".join(REASONING_KEYS)})\b""", self._get_source(kwargs))
            if not is_last and (field.key == "content" or reads_reasoning):
                return "the reasoning of earlier turns"
            raise InputError(
                f"the model's chat template omits the reasoning of {location}; remove it or {_RENDER_HINT}"
            )
        if "tool_calls" in message:
            return _CONTENT_WITH_TOOL_CALLS
        raise InputError(f"the model's chat template omits the content of {location}")

    def _find_end(self, text: str, span: Span) -> int:
        """Return the end offset of `span`. A tool call extends to the last special token, which ends the turn."""
        if not span.is_tool_call:
            return span.end
        tail = self._tokenizer.backend_tokenizer.encode(text[span.end :], add_special_tokens=False)
        offsets = zip(tail.ids, tail.offsets, strict=True)
        starts = (start for token, (start, _) in offsets if token in self._special_tokens)
        return span.end + max(starts, default=len(text) - span.end)

    def _append_prefill(
        self, prompt: str, messages: list[Message], kwargs: Kwargs, prefill: str
    ) -> tuple[str, list[Span]]:
        if re.match(rf"\s*{OPENING_TAG}", prefill):
            prompt = re.sub(rf"{OPENING_TAG}\s*\z", "", prompt)
        else:
            prompt += self._get_reply_header(messages, kwargs)
        segments = split_reasoning(prefill, opens_reasoning(prompt))
        return prompt + prefill, [Span(role, len(prompt) + start, len(prompt) + end) for role, start, end in segments]

    def _get_reply_header(self, messages: list[Message], kwargs: Kwargs) -> str:
        """Return the text between the generation prompt and a reply, such as gpt-oss's channel name."""
        # Earlier assistant turns are excluded, since a reply changes how their reasoning is rendered.
        context = [message for message in messages[:1] if message["role"] in ("system", "developer")]
        context += [message for message in messages if message["role"] == "user"][-1:] or [_USER_MESSAGE]
        prompt = self._apply_template(context, kwargs)
        reply = self.render([*context, {"role": "assistant", "content": "?"}], kwargs).text[:-1]
        return reply.removeprefix(prompt) if reply.startswith(prompt) else ""


def _bind_date(template: str, date: str) -> str:
    """Bind `strftime_now` to `date`, so that a template that prints the date gives the same tokens on every run."""
    if "strftime_now" not in template:
        return template
    day = datetime.date.fromisoformat(date)
    fields = "".join(f" | replace('%{code}', '{day.strftime('%' + code)}')" for code in "aAbBdFHIjmMpSyY")
    return "{% macro strftime_now(format) %}{{ format" + fields + " }}{% endmacro %}{{ '' }}" + template
