"""Tokenize imported completions, or validate their imported token ids."""

import json

import polars as pl

from ...store import Framing
from ...store.keys import compute_digest, compute_tokens_key
from ...store.views import DRAWS
from ..errors import InputError
from .completions import MESSAGE_COLUMN
from .framing import merge_template_kwargs
from .messages import Message
from .models import ResolvedModel
from .raw_table import RowWarnings
from .rows import InputRows
from .tokenizer import Completion, Tokenizer

_UNRENDERED_WARNINGS = {"tool_calls": "they are dropped", "reasoning_content": "it is written as a <think> block"}


def tokenize_completions(
    table: pl.DataFrame,
    indices: pl.Series,
    model: ResolvedModel,
    rows: InputRows,
    framing: Framing,
    warnings: RowWarnings,
) -> pl.DataFrame:
    """Return `table` with the store's sample columns. `indices` has each completion's index within its prompt.

    Token ids in the input are kept. Raises InputError if they do not decode to the input's text.
    """
    tokenizer, samples = model.tokenizer, []
    inputs = table.select(
        *(indices.alias("index"), "prompt", "token_ids", "text", "completion_ids", "truncated", "in_reasoning"),
        message=table.get_column(MESSAGE_COLUMN, default=None),
        kwargs=rows.template_kwargs if framing.row_kwargs else pl.lit("{}"),
    ).iter_rows()
    for row, values in enumerate(inputs):
        index, prompt, prompt_ids, text, token_ids, truncated, in_reasoning, message, kwargs = values
        if token_ids is None and message:
            message, rendered = json.loads(message), None
            if framing.style == "chat":
                rendered = tokenizer.chat_template.render_completion(message, merge_template_kwargs(framing, kwargs))
            for key, consequence in _UNRENDERED_WARNINGS.items():
                if rendered is None and key in message:
                    warning = f"no chat template of {model.record.name} renders {key}, so {consequence}"
                    warnings.add(rows.locations, row, warning)
            generated, length = rendered or _inline_reasoning(message, in_reasoning)
            token_ids, completion = tokenizer.encode_continuation(generated)
            # Exclude tool calls from the stored text, or the labeler could extract an argument as the answer.
            completion = completion.align_to(generated[:length])
        elif token_ids is None:
            token_ids, completion = tokenizer.encode_continuation(text)
        else:
            with rows.locations.annotate_errors(row):
                if (token_id := max(token_ids + prompt_ids)) >= model.record.vocabulary_size:
                    raise InputError(f"token id {token_id} is outside the vocabulary of {model.record.name}")
                while len(token_ids) > 1 and tokenizer.special_tokens.issuperset(token_ids[-2:]):
                    token_ids.pop()  # Keep only the first trailing special token; the others are padding.
                completion = _align_text(tokenizer, token_ids, text, model.record.name)
        # Equal texts with different tools or template variables are different prompts.
        prompt_id = compute_digest(prompt, 0 if kwargs == "{}" else kwargs, digits=16)
        tokens_key = compute_tokens_key(prompt_ids + token_ids)
        sample_key = compute_digest(prompt_id, index, tokens_key, completion.text, truncated, digits=16)
        keys = {"prompt_id": prompt_id, "sample": index, "sample_key": sample_key, "tokens_key": tokens_key}
        samples.append(keys | {"completion_ids": token_ids} | completion.to_columns())
    schema = {"prompt_id": pl.String} | {name: DRAWS[name] for name in DRAWS if name not in ("draw_key", "truncated")}
    return table.drop("text", "completion_ids", MESSAGE_COLUMN, strict=False).hstack(pl.DataFrame(samples, schema))


def _inline_reasoning(message: Message, in_reasoning: bool) -> tuple[str, int]:
    """Restore the `<think>` block that a server's reasoning parser has split off. Returns the text and its length."""
    text = message["content"]
    if reasoning := message.get("reasoning_content"):
        opening_tag, reply = "" if in_reasoning else "<think>\n", f"\n</think>\n\n{text.lstrip()}" if text else ""
        text = opening_tag + reasoning.strip() + reply
    return text, len(text)


def _align_text(tokenizer: Tokenizer, token_ids: list[int], text: str | None, model_name: str) -> Completion:
    """Decode `token_ids`, with offsets into `text`, which may lack whitespace, a stop string or special tokens."""
    has_stop_token = bool(token_ids) and token_ids[-1] in tokenizer.special_tokens
    for special in (True, False):
        completion = tokenizer.decode_completion(token_ids, has_stop_token, special)
        if text is None:
            return completion
        if (stripped := completion.text.lstrip()).startswith(text.strip()):
            return completion.align_to(text, len(text) - len(text.lstrip()) - (len(completion.text) - len(stripped)))
    raise InputError(
        f"with the tokenizer of {model_name}, the token ids decode to {tokenizer.decode(token_ids)[:30]!r} "
        f"and not {str(text)[:30]!r}; remove the token id columns"
    )
