"""Detects and masks reasoning blocks such as `<think>...</think>`, which are not part of a completion's reply."""

import re

_DELIMITERS = (
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),
    ("<reasoning>", "</reasoning>"),
    ("<seed:think>", "</seed:think>"),
    ("[think]", "[/think]"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|start_thinking|>", "<|end_thinking|>"),
    ("<|channel>thought", "<channel|>"),
)
_MAX_BLOCKS = 16
_COMPLETE_ENDING = re.compile(r"(?:[.!。}$\]*>]|\\\)|(?:####|answer:) ?\S+)\s*\Z")

# gpt-oss writes a sequence of messages, each with a channel. Decoding without special tokens leaves only their names.
_FINAL_CHANNEL = re.compile(r"<\|channel\|>final[^<]{0,20}(?:<\|constrain\|>\w{0,20})?<\|message\|>|assistantfinal")
_OTHER_CHANNEL = re.compile(
    r"<\|channel\|>(?:analysis|commentary)|\A\s*(?:assistant)?(?:analysis(?=[^\s:,.])|commentary to=)"
)
_BARE_FINAL_CHANNEL = re.compile(r"\s*final(?=[^\sa-z:])")
_CHANNEL_OPENERS = ("<|channel|>analysis", "<|channel|>analysis<|message|>")


def opens_reasoning(prompt: str) -> bool:
    """Return whether a prompt ends by opening a reasoning block, as some chat templates do."""
    return prompt.rstrip().lower().endswith((*(opener for opener, _ in _DELIMITERS), *_CHANNEL_OPENERS))


def closes_reasoning(text: str) -> bool:
    """Return whether `text` contains the end of a reasoning block."""
    lowered = text.lower()
    return any(closer in lowered for _, closer in _DELIMITERS) or bool(_FINAL_CHANNEL.search(text))


def lowercase_preserving_offsets(text: str) -> str:
    """Return `text` in lower case with unchanged offsets. `str.lower` expands "İ" to two characters."""
    return text.replace("İ", "I").lower()


def mask_reasoning(text: str, truncated: bool) -> tuple[str, str]:
    """Return `text` with its reasoning replaced by white space of equal length, and the same in lower case."""
    if reply_start := _find_final_channel(text):
        text = _mask(text, 0, reply_start)
    lowered = lowercase_preserving_offsets(text)
    if "<" not in text and "think" not in lowered:
        return text, lowered
    for opener, closer in _DELIMITERS:
        for block_count in range(_MAX_BLOCKS):
            left, right = lowered.find(opener), lowered.find(closer)
            if right < 0 and (left < 0 or not (truncated or _is_unfinished(lowered, opener))):
                break
            right = len(text) if right < 0 else right + len(closer)
            if not 0 <= left < right:
                # If the first closer has no opener, the prompt opened the block. For a later one, mask only the tag.
                left = right - len(closer) if block_count else 0
            text, lowered = _mask(text, left, right), _mask(lowered, left, right)
    return text, lowered


def _find_final_channel(text: str) -> int:
    """Return the offset of gpt-oss's reply: `len(text)` if it has none, and 0 for a text without channels."""
    if final := ("final" in text and (_FINAL_CHANNEL.search(text) or _BARE_FINAL_CHANNEL.match(text))):
        return final.end()
    return len(text) if ("analysis" in text or "commentary" in text) and _OTHER_CHANNEL.search(text) else 0


def _is_unfinished(lowered: str, opener: str) -> bool:
    """Return whether a block without a closer is all reasoning. A small model may omit the closer and still reply."""
    return "channel" in opener or (lowered.lstrip().startswith(opener) and not _COMPLETE_ENDING.search(lowered[-80:]))


def _mask(text: str, start: int, end: int) -> str:
    return text[:start] + "\n".rjust(end - start) + text[end:]
