"""Locate a model's files, and pin its revision and dtype for a store. No weights are loaded."""

import datetime
import re
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from ...store import Adapter, Dataset, Model, Store
from ...store.keys import compute_digest
from ..checkpoints import (
    Checkpoint,
    find_adapter_base,
    find_file,
    get_vocabulary_size,
    read_json,
    read_tensor_headers,
    read_weights_dtype,
)
from ..errors import InputError
from .files import hash_file
from .tokenizer import Tokenizer

# The files that transformers reads. Others, such as logs or a trainer's state, do not affect a model's revision.
_MODEL_FILES = re.compile(
    r"(adapter_|pytorch_)?model\.(safetensors|bin)(\.index\.json)?|(adapter_|generation_)?config\.json|merges\.txt"
    r"|(tokenizer|tokenizer_config|chat_template|vocab|added_tokens|special_tokens_map)\.(json|jinja|model|txt)"
)
_CONFIG_FILES = ("config.json", "adapter_config.json")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_IGNORED_ADAPTER = (
    "from a layertap version that ignored its adapter, so its samples and activations are the base model's "
    "(unless peft was installed at that time)"
)


@dataclass(frozen=True)
class ModelFiles:
    """A hub id with its commit, or a directory."""

    source: str
    revision: str | None
    base: Checkpoint | None = None
    """The base model of the PEFT adapter in `source`, if any. It is `source` itself if the base weights are there."""

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.source, self.revision)

    def load_tokenizer(self, date: str) -> Tokenizer:
        """Load the tokenizer. An adapter's tokenizer and chat template take precedence over its base model's."""
        with _translate_load_errors(self.source):
            if self.base and any(find_file(self.checkpoint, name) for name in _TOKENIZER_FILES):
                tokenizer = self._load("AutoTokenizer", self.checkpoint, config=self.load_config())
            else:
                tokenizer = self._load("AutoTokenizer", self.base or self.checkpoint)
            if self.base and (template := find_file(self.checkpoint, "chat_template.jinja")):
                tokenizer.chat_template = template.read_text(encoding="utf-8")
            if not tokenizer.chat_template:  # Vision-language checkpoints may keep it in their processor's file.
                processor_template = read_json(self.base or self.checkpoint, "chat_template.json") or {}
                tokenizer.chat_template = processor_template.get("chat_template")
        # Without its files, transformers builds an empty tokenizer rather than fail.
        if not (hasattr(tokenizer, "backend_tokenizer") and tokenizer.encode("a 1", add_special_tokens=False)):
            raise InputError(f"{self.source} has no usable tokenizer; add a tokenizer.json to its files")
        return Tokenizer(tokenizer, date)

    def verify_revision(self, record: Model) -> None:
        """Raise InputError if this node's copy of a model directory differs from the one in `record`."""
        _verify_directory_version(self.source, _get_checkpoint_version(record))
        if self.base and record.adapter:
            _verify_directory_version(self.base.source, _get_base_version(record.adapter))
        elif _find_base(self.checkpoint):
            raise InputError(f"a worker found an adapter in {self.source}, but the driver did not; rerun online")

    def load_config(self) -> Any:
        return self._load("AutoConfig", self.base or self.checkpoint)

    def _load(self, loader: str, checkpoint: Checkpoint, **options: Any) -> Any:
        import transformers

        transformers.logging.set_verbosity_error()
        with _translate_load_errors(checkpoint.source):
            return getattr(transformers, loader).from_pretrained(
                checkpoint.source, revision=checkpoint.revision, trust_remote_code=False, **options
            )


class _Version(NamedTuple):
    revision: str  # The commit of a hub repository, or the digest of a directory's file contents.
    metadata_digest: str | None  # A directory's `_hash_file_metadata`, stored as `Model.stamp`. None for the hub.


@dataclass(frozen=True)
class ResolvedModel:
    record: Model
    files: ModelFiles

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.files.load_tokenizer(self.record.date)

    @cached_property
    def vocabulary(self) -> pl.DataFrame:
        return self.tokenizer.build_vocabulary()


def resolve_model(store: Store, name: str, dtype: str, on_cpu: Callable[[], bool]) -> ResolvedModel:
    """Return the model's files with the store's record of it, or with a new record. Nothing is committed.

    Args:
        name: A directory, or a hub id with an optional `@revision`.
        dtype: A torch dtype's name, or `auto`.
        on_cpu: Returns whether the workers have no GPU. It is called only if `dtype` is `auto`.

    Raises:
        InputError: The model cannot be loaded, or the store has results for different model files or another dtype.
    """
    models, directory = store.list_models(), Path(name).expanduser()
    if directory.is_dir() or any(model.name == str(directory) for model in models):
        name = str(directory)
    stored = next((model for model in models if model.name == name), None)
    files, (revision, metadata_digest), adapter = _resolve_files(name, stored, models)
    if metadata_digest and not stored:  # A directory that was moved or copied is the same model.
        copies = (model for model in models if model.revision == revision and dtype in ("auto", model.dtype))
        stored = next(copies, None)
    if stored and stored.revision == revision and dtype in ("auto", stored.dtype):
        return ResolvedModel(replace(stored, stamp=metadata_digest, adapter=adapter), files)
    if stored and (store.list_units(weights=stored.weights) or len(store.read_draws(stored))):
        change = _describe_change(stored, revision, adapter, dtype)
        raise InputError(f"{store.path} contains {name} {change}; use another --store")
    return _create_model_record(name, files, _Version(revision, metadata_digest), adapter, dtype, on_cpu)


def _resolve_files(name: str, stored: Model | None, models: list[Model]) -> tuple[ModelFiles, _Version, Adapter | None]:
    """Return the model's files, their version and its adapter. An adapter's version also covers its base model."""
    versions = [_get_checkpoint_version(model) for model in models]
    versions += [_get_base_version(model.adapter) for model in models if model.adapter]
    repository, _, requested_revision = name.partition("@")
    is_directory = Path(name).is_dir() or bool(stored and stored.stamp)
    checkpoint = Checkpoint(str(Path(name).absolute())) if is_directory else Checkpoint(repository, requested_revision)
    stored_version = _get_checkpoint_version(stored) if stored else None
    checkpoint, version = _pin_checkpoint(checkpoint, stored_version, versions)

    stored_adapter = stored.adapter if stored and _get_checkpoint_version(stored).revision == version.revision else None
    if stored_adapter and not checkpoint.is_local:
        base = checkpoint if stored_adapter.base is None else Checkpoint(stored_adapter.base)
    elif stored and not checkpoint.is_local:
        base = None
        with suppress(InputError):  # Ignore hub errors, so that a finished store works without access to its model.
            base = _find_base(checkpoint) if not stored.stamp else None
    else:
        base = _find_base(checkpoint)
    if base is None:
        return ModelFiles(*checkpoint), version, None

    base_version = version
    if base != checkpoint:
        try:
            stored_base_version = _get_base_version(stored_adapter) if stored_adapter else None
            base, base_version = _pin_checkpoint(base, stored_base_version, versions)
            if not stored_adapter and _find_base(base):
                raise InputError(f"{base.source} also contains an adapter; merge it into the weights first")
        except InputError as error:
            raise InputError(f"cannot use the base model that adapter_config.json of {name} names: {error}") from None
    adapter = Adapter(version.revision, None if base == checkpoint else base.source, *base_version)
    combined_version = version._replace(revision=compute_digest("adapter", version.revision, base_version.revision))
    return ModelFiles(*checkpoint, base), combined_version, adapter


def _pin_checkpoint(
    checkpoint: Checkpoint, stored_version: _Version | None, versions: list[_Version]
) -> tuple[Checkpoint, _Version]:
    """Return the pinned checkpoint and its version: a directory's digest, else `stored_version` or the hub commit."""
    if checkpoint.is_local:
        metadata_digest = _hash_file_metadata(directory := Path(checkpoint.source))
        cached = next((version for version in versions if version.metadata_digest == metadata_digest), None)
        return checkpoint, cached or _Version(_hash_file_contents(directory), metadata_digest)
    version = stored_version or _Version(_get_hub_commit(checkpoint), None)
    return Checkpoint(checkpoint.source, None if version.metadata_digest else version.revision), version


def _get_checkpoint_version(model: Model) -> _Version:
    return _Version(model.adapter.revision if model.adapter else model.revision, model.stamp)


def _get_base_version(adapter: Adapter) -> _Version:
    return _Version(adapter.base_revision, adapter.base_stamp)


def _find_base(checkpoint: Checkpoint) -> Checkpoint | None:
    with _translate_load_errors(checkpoint.source):
        return find_adapter_base(checkpoint)


def _verify_directory_version(source: str, version: _Version) -> None:
    if version.metadata_digest is None:
        return
    if not (directory := Path(source)).is_dir():
        raise InputError(f"model directory {directory} is missing on a worker; copy it to every node, or use a hub id")
    if _hash_file_metadata(directory) != version.metadata_digest and _hash_file_contents(directory) != version.revision:
        raise InputError(f"a worker's copy of {directory} differs from the model in the store; copy it to every node")


def _describe_change(stored: Model, revision: str, adapter: Adapter | None, dtype: str) -> str:
    if stored.revision == revision:
        return f"in {stored.dtype}, not {dtype}"
    if adapter and adapter.revision == stored.revision:
        return _IGNORED_ADAPTER
    if adapter and adapter.revision == _get_checkpoint_version(stored).revision:
        return f"with a different version of its base model {adapter.base}"
    return "with different weights, configuration or tokenizer files from its current ones"


def explain_ignored_adapter(model: Model) -> str | None:
    """Return a warning if the model's directory had an adapter when it was recorded, and the record names none."""
    directory = Path(model.name)
    with suppress(InputError, OSError):
        has_unrecorded_adapter = not model.adapter and (directory / "adapter_config.json").is_file()
        if has_unrecorded_adapter and _hash_file_metadata(directory) == model.stamp:
            return f"the store has {model.name} {_IGNORED_ADAPTER}; to apply the adapter, rerun with another --store"
    return None


def _create_model_record(
    name: str, files: ModelFiles, version: _Version, adapter: Adapter | None, dtype: str, on_cpu: Callable[[], bool]
) -> ResolvedModel:
    full_config = files.load_config()
    config = full_config.get_text_config()
    from transformers.models.auto import modeling_auto

    is_causal = full_config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    is_vision_language = (
        full_config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        and not any(getattr(part, "is_encoder_decoder", False) for part in (full_config, config))
        and all(hasattr(config, field) for field in ("num_hidden_layers", "hidden_size", "vocab_size"))
    )
    if not (is_causal or is_vision_language):
        raise InputError(f"{name} is a {full_config.model_type} model; layertap needs a causal language model")
    if dtype == "auto":
        with _translate_load_errors(name):
            dtype = str(full_config.dtype or config.dtype or read_weights_dtype(files.base or files.checkpoint))
        dtype = dtype.removeprefix("torch.")
        if dtype not in ("bfloat16", "float16") or (not _cpu_supports_dtype(dtype) and on_cpu()):
            dtype = "float32"
    tokenizer = files.load_tokenizer(date := datetime.date.today().isoformat())
    record = Model(
        name=name,
        revision=version.revision,
        stamp=version.metadata_digest,
        dtype=dtype,
        n_layers=config.num_hidden_layers + 1,
        width=config.hidden_size,
        vocabulary_size=(files.base and _read_adapter_vocabulary_size(files)) or config.vocab_size,
        context=getattr(config, "max_position_embeddings", None),
        has_chat_template=tokenizer.has_chat_template,
        date=date,
        adapter=adapter,
        bos_token_id=-1 if tokenizer.bos_token_id is None else tokenizer.bos_token_id,
    )
    resolved = ResolvedModel(record, files)
    vars(resolved)["tokenizer"] = tokenizer  # Initialize the cached property, so that it is not loaded again.
    return resolved


def _read_adapter_vocabulary_size(files: ModelFiles) -> int | None:
    with _translate_load_errors(files.source):
        if headers := read_tensor_headers(files.checkpoint, "adapter_model.safetensors"):
            return get_vocabulary_size({name: tensor["shape"] for name, tensor in headers.items()})
        if not find_file(files.checkpoint, "adapter_model.bin"):
            raise ValueError("it has an adapter_config.json but no adapter_model.safetensors or adapter_model.bin")
    return None


def _cpu_supports_dtype(dtype: str) -> bool:
    import torch

    supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{'bf16' if dtype == 'bfloat16' else 'fp16'}_supported")
    return torch.backends.mkldnn.is_available() and bool(supported())


def _list_model_files(directory: Path) -> list[Path]:
    if not any((directory / name).is_file() for name in _CONFIG_FILES):
        raise InputError(f"{directory} has no {' or '.join(_CONFIG_FILES)}; write the model with save_pretrained")
    names = {path.name for path in directory.iterdir() if _MODEL_FILES.fullmatch(path.name)}
    for index in [name for name in names if name.endswith(".index.json")]:  # Shards may have any name.
        with _translate_load_errors(str(directory)):
            names |= set((read_json(Checkpoint(str(directory)), index) or {}).get("weight_map", {}).values())
    if missing := sorted(name for name in names if not (directory / name).is_file()):
        raise InputError(f"the model file {directory / missing[0]} is missing; copy or download the model again")
    return [directory / name for name in sorted(names)]


def _hash_file_metadata(directory: Path) -> str:
    """Return a digest of the files' names, inodes, sizes and timestamps, which detects changes without reading them."""
    file_stats = [(path.name, path.stat()) for path in _list_model_files(directory)]
    return compute_digest([(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in file_stats])


def _hash_file_contents(directory: Path) -> str:
    with ThreadPoolExecutor(8) as pool:
        return compute_digest(list(pool.map(lambda path: (path.name, hash_file(path)), _list_model_files(directory))))


def _get_hub_commit(checkpoint: Checkpoint) -> str:
    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    download = partial(hf_hub_download, checkpoint.source, revision=checkpoint.revision or None)
    with _translate_load_errors("@".join(filter(None, checkpoint))), disable_progress_bars():
        try:
            return Path(download("config.json")).parent.name
        except errors.EntryNotFoundError:
            return Path(download("adapter_config.json")).parent.name


@contextmanager
def _translate_load_errors(name: str) -> Generator[None]:
    """Convert the errors of the hub client and transformers to one-line InputErrors."""
    from huggingface_hub import errors

    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, errors.HfHubHTTPError) as error:
        login = f"accept its terms at https://huggingface.co/{name.partition('@')[0]} and run `hf auth login`"
        messages = {
            errors.GatedRepoError: f"is gated; {login}",
            errors.HFValidationError: "is neither a directory nor a hub id; check --model",
            errors.HfHubHTTPError: f"is not a directory, and the hub does not serve it; check the name or {login}",
            errors.LocalEntryNotFoundError: "is not cached and the hub is unreachable; go online or pass a directory",
        }
        for error_type, message in messages.items():
            if isinstance(error, error_type) or isinstance(error.__cause__, error_type):
                raise InputError(f"{name} {message}") from None
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"{name} cannot be loaded: {cause}") from None


def resolve_stored_model(store: Store, dataset: Dataset) -> ResolvedModel:
    """Return the checkpoint that produced the dataset's activations. Raises `InputError` if its weights changed."""
    return resolve_model(store, dataset.model, store.get_model(dataset.model).dtype, lambda: True)
