"""The engine's errors."""


class ModelError(Exception):
    """The model cannot do what was requested. The message is one line that names the cause and the remedy."""


class ModelTooLargeError(ModelError):
    """The weights do not fit on the given devices."""


class UnsupportedModelError(Exception):
    """The fast path cannot run this model, for the reason in the message."""


def build_non_finite_error() -> ModelError:
    return ModelError(
        "the model produced NaN or infinite values; "
        "use dtype bfloat16 or float32 if this is float16, or else check its weights"
    )


def build_out_of_memory_error(circumstance: str) -> ModelError:
    return ModelError(f"out of memory {circumstance}; use dtype bfloat16, fewer tokens, fewer workers or more memory")


def get_first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
