"""Reads a checkpoint's metadata, in a directory or on the hub, without torch and without downloading weights.

The engine imports this module too, so it raises no `InputError`, only `ValueError`, `OSError` and hub errors.
"""

import json
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

# Other PEFT types are rejected because they add virtual tokens, change the layers, or need `PeftModel.forward`.
SUPPORTED_PEFT_TYPES = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "VERA", "LN_TUNING", "TRAINABLE_TOKENS")
_UNSUPPORTED_ADAPTER_OPTIONS = ("alora_invocation_tokens", "layer_replication", "arrow_config")
# These values of `init_lora_weights` modify the base weights, using training data or random numbers that are not saved.
_IRREPRODUCIBLE_INITIALIZATIONS = ("corda", "astra", "lora_ga", "loftq", "pissa_niter")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_VOCABULARY_TENSOR = re.compile(
    r"\.(embed_tokens|embed_in|embeddings|word_embeddings|wte|lm_head|embed_out)"
    r"(\.token_adapter)?(\.base_layer)?\.weight$"
)
_SAFETENSORS_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_TORCH_STORAGES = {b"BFloat16": "bfloat16", b"Half": "float16", b"Float": "float32"}


class Checkpoint(NamedTuple):
    """A directory, or a hub id with an optional revision."""

    source: str
    revision: str | None = None

    @property
    def is_local(self) -> bool:
        return Path(self.source).is_dir()


def find_file(checkpoint: Checkpoint, filename: str, *, download: bool = True) -> Path | None:
    """Return the local path of `filename`, or None if it is missing (or uncached, offline or without `download`)."""
    if checkpoint.is_local:
        path = Path(checkpoint.source, filename)
        return path if path.is_file() else None
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils.tqdm import disable_progress_bars

    # Skip the request if `revision` is a commit hash and the cache has the file or records that it does not exist.
    cached_path = try_to_load_from_cache(checkpoint.source, filename, revision=checkpoint.revision)
    if not download or (cached_path is not None and re.fullmatch("[0-9a-f]{40}", checkpoint.revision or "")):
        return Path(cached_path) if isinstance(cached_path, str) else None
    try:
        with disable_progress_bars():
            return Path(hf_hub_download(checkpoint.source, filename, revision=checkpoint.revision))
    except errors.EntryNotFoundError:
        return None


def read_json(checkpoint: Checkpoint, filename: str) -> dict[str, Any] | None:
    if (path := find_file(checkpoint, filename)) is None:
        return None
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{filename} is not valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise ValueError(f"{filename} is not a JSON object")
    return content


def find_adapter_base(checkpoint: Checkpoint) -> Checkpoint | None:
    """Return the base model of the checkpoint's PEFT adapter, or None if it has no adapter.

    A local `checkpoint` with full weights is its own base, as in transformers. A hub repository is its own base only
    if `base_model_name_or_path` is not another hub id, because its weights often have the adapter merged in already.

    Raises:
        ValueError: The adapter cannot be applied, or its base model is unknown.
    """
    if (config := read_json(checkpoint, "adapter_config.json")) is None:
        return None
    _validate_adapter_config(config)
    name = str(config.get("base_model_name_or_path") or "")
    is_hub_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and name != checkpoint.source
    if checkpoint.is_local:
        filenames = [file + suffix for file in _WEIGHT_FILES for suffix in ("", ".index.json")]
        if any(find_file(checkpoint, filename) for filename in filenames):
            return checkpoint
    elif not is_hub_id and find_file(checkpoint, "config.json"):
        return checkpoint
    for directory in (Path(name).expanduser(), Path(checkpoint.source, name)):
        if name and directory.is_dir():
            return Checkpoint(str(directory.resolve()))
    if not is_hub_id:
        raise ValueError(
            f"base_model_name_or_path={name!r} in adapter_config.json is neither a directory nor a hub id; "
            "set it to the adapter's base model"
        )
    return Checkpoint(name, config.get("revision"))


def _validate_adapter_config(config: dict[str, Any]) -> None:
    advice = "save the model with the adapter merged into its weights, if the method allows it"
    if (peft_type := config.get("peft_type")) not in SUPPORTED_PEFT_TYPES:
        raise ValueError(
            f"adapters with peft_type={peft_type} cannot be applied (supported: {', '.join(SUPPORTED_PEFT_TYPES)}); "
            f"{advice}"
        )
    if (task_type := config.get("task_type")) not in (None, "CAUSAL_LM"):
        raise ValueError(f"adapters with task_type={task_type} cannot be applied; use one with task_type=CAUSAL_LM")
    options = [option for option in _UNSUPPORTED_ADAPTER_OPTIONS if config.get(option)]
    if str(config.get("init_lora_weights")).startswith(_IRREPRODUCIBLE_INITIALIZATIONS):
        options.append("init_lora_weights")
    if options:
        raise ValueError(f"adapters with {options[0]}={config[options[0]]} cannot be applied; {advice}")


def get_vocabulary_size(shapes: dict[str, Any]) -> int | None:
    """Return the row count of the embedding or head in an adapter's tensor `shapes`, or None if it saved neither."""
    return next((shape[0] for name, shape in shapes.items() if _VOCABULARY_TENSOR.search(name)), None)


def read_tensor_headers(checkpoint: Checkpoint, filename: str) -> dict[str, dict[str, Any]] | None:
    """Return the `dtype` and `shape` of each tensor in the safetensors file `filename`, or None if it is missing."""
    if (prefix := _read_prefix(checkpoint, filename, 8)) is None:
        return None
    size = min(int.from_bytes(prefix, "little"), 10**8)  # The maximum size of a safetensors header.
    try:
        header = json.loads((_read_prefix(checkpoint, filename, 8 + size) or b"")[8:])
    except ValueError:
        raise ValueError(f"{filename} is not a valid safetensors file") from None
    return {name: tensor for name, tensor in header.items() if name != "__metadata__"}


def read_weights_dtype(checkpoint: Checkpoint) -> str | None:
    """Return the most common floating-point dtype in the checkpoint's first shard, or None if it has none."""
    if headers := read_tensor_headers(checkpoint, _get_first_shard(checkpoint, "model.safetensors")):
        element_counts: Counter[str] = Counter()
        for tensor in headers.values():
            if dtype := _SAFETENSORS_DTYPES.get(tensor["dtype"]):
                element_counts[dtype] += math.prod(tensor["shape"])
        return max(element_counts, key=element_counts.__getitem__, default=None)
    # The pickle at the start of the file names each tensor's storage class. It is searched, never loaded.
    prefix = _read_prefix(checkpoint, _get_first_shard(checkpoint, "pytorch_model.bin"), 2**16)
    match = re.search(rb"torch\n(BFloat16|Half|Float)Storage\n", prefix or b"")
    return _TORCH_STORAGES[match[1]] if match else None


def _get_first_shard(checkpoint: Checkpoint, filename: str) -> str:
    index = read_json(checkpoint, f"{filename}.index.json") or {}
    return min(index.get("weight_map", {}).values(), default=filename)


def _read_prefix(checkpoint: Checkpoint, filename: str, size: int) -> bytes | None:
    """Return the first `size` bytes of a file. An uncached file is read with a range request."""
    if path := find_file(checkpoint, filename, download=False):
        with path.open("rb") as file:
            return file.read(size)
    if checkpoint.is_local:
        return None
    from huggingface_hub import constants, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    if constants.HF_HUB_OFFLINE:
        return None
    url = hf_hub_url(checkpoint.source, filename, revision=checkpoint.revision)
    headers = build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}
    with get_session().stream("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
        if response.status_code == 404:
            return None
        hf_raise_for_status(response)
        return next(response.iter_bytes(size), b"")
