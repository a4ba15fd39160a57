"""Regexes, valid for both `re` and polars, that match the reasoning block at the start of an assistant's text."""

OPENING_TAG = r"(?:<think>|\[THINK\]|<\|channel>thought|<\|channel\|>analysis<\|message\|>)"
_CLOSING_TAG = r"(?:</think>|\[/THINK\]|<channel\|>|<\|end\|>)"

# In each pattern, the match is the block with its tags and group 1 is the text between them.
OPENED_IN_PROMPT = rf"(?s)\A(.*?)(?:{_CLOSING_TAG}|\z)"
OPENED_IN_TEXT = rf"(?s)\A\s*{OPENING_TAG}(.*?)(?:{_CLOSING_TAG}|\z)"
CLOSED_ONLY = r"(?s)\A(.*?)</think>"  # A closing tag without an opening tag.
