"""Hash texts, so that a saved probe can record which texts it was fitted on."""

import hashlib
import json
from collections.abc import Iterable

from .messages import get_texts


def hash_text(text: str) -> str:
    """Return 16 hexadecimal digits. Leading and trailing white space is ignored."""
    return hashlib.blake2b(text.strip().encode(errors="surrogatepass"), digest_size=8).hexdigest()


def hash_texts(texts: Iterable[str], is_conversation: bool) -> list[set[str]]:
    """Return for each text its hash and, if it is a conversation as JSON, the hashes of its user turns."""
    return [set(map(hash_text, [text, *(get_user_turns(text) if is_conversation else ())])) for text in texts]


def get_user_turns(conversation: str) -> list[str]:
    return ["\n".join(get_texts(message)) for message in json.loads(conversation) if message["role"] == "user"]
