"""Applies a PEFT adapter to a transformers model."""

import copy
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from ..checkpoints import Checkpoint, find_adapter_base, find_file, get_vocabulary_size
from .errors import ModelError
from .memory import is_out_of_memory

# Rounding a merged weight to half precision erases small updates, which biases the model towards its base model.
# An adapter stays unmerged if any layer would lose more than this fraction of its update.
MAX_LOST_UPDATE_FRACTION = 0.01


@dataclass(frozen=True)
class Adapter:
    checkpoint: Checkpoint
    base: Checkpoint
    directory: str
    """The local directory that contains the adapter's configuration and weights."""
    shapes: dict[str, torch.Size]


def find_adapter(checkpoint: Checkpoint, base: Checkpoint | None = None) -> Adapter | None:
    """Return the checkpoint's adapter, or None. `base` overrides the base model that the adapter names."""
    if (base := base or find_adapter_base(checkpoint)) is None:
        return None
    from peft import load_peft_weights

    find_file(checkpoint, "adapter_config.json")
    path = find_file(checkpoint, "adapter_model.safetensors") or find_file(checkpoint, "adapter_model.bin")
    if path is None:
        raise ValueError("it has an adapter_config.json but no adapter_model.safetensors or adapter_model.bin")
    shapes = {name: tensor.shape for name, tensor in load_peft_weights(str(path.parent), device="cpu").items()}
    return Adapter(checkpoint, base, str(path.parent), shapes)


def select_auto_class(config: Any, adapter: Adapter | None = None) -> Any:
    """Return the text-only auto class if one exists, unless `adapter` was trained on the vision-language class."""
    if config.model_type not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return AutoModelForCausalLM
    adapts_multimodal_class = adapter is not None and any(".language_model." in name for name in adapter.shapes)
    has_text_class = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return AutoModelForCausalLM if has_text_class and not adapts_multimodal_class else AutoModelForImageTextToText


def load_base_model(checkpoint: Checkpoint, config: Any, adapter: Adapter | None, **options: Any) -> tuple[Any, Any]:
    """Load `checkpoint` without its adapter, and return the module and transformers' loading info."""
    if adapter:
        # transformers would load an adapter stored with the weights, unchecked. A nonexistent subfolder prevents it.
        options["adapter_kwargs"] = {"subfolder": "no-adapter"}
    return select_auto_class(config, adapter).from_pretrained(
        checkpoint.source,
        revision=checkpoint.revision,
        config=config,
        trust_remote_code=False,
        output_loading_info=True,
        **options,
    )


@torch.no_grad()
def apply_adapter(module: Any, adapter: Adapter) -> Any:
    """Return `module` with the adapter merged into its weights.

    If the model is quantized, or merging would lose more than `MAX_LOST_UPDATE_FRACTION` of a layer's update,
    peft's layers remain unmerged in the module. Weights on the meta device are skipped.

    Raises:
        ModelError: The adapter does not match the module.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            peft_model = _inject_adapter(module, adapter)
            if _can_merge(peft_model):
                _untie_adapted_weights(peft_model)
                module = peft_model.merge_and_unload()
            else:
                module = peft_model.get_base_model()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())[:400]
        raise ModelError(
            f"cannot apply the adapter {adapter.checkpoint.source} to {adapter.base.source} ({cause}); "
            "check that it was trained on this base model"
        ) from error
    if path := find_file(adapter.checkpoint, "generation_config.json"):
        module.generation_config = GenerationConfig.from_pretrained(path.parent)
    return module


def _inject_adapter(module: Any, adapter: Adapter) -> Any:
    from peft import PeftConfig, PeftModel

    is_resized = _resize_vocabulary(module, adapter)
    config = PeftConfig.from_pretrained(adapter.directory)
    config.inference_mode = True
    peft_model = PeftModel(module, config)
    report = peft_model.load_adapter(adapter.directory, "default", torch_device="cpu")
    # After a resize, peft saves an embedding in `modules_to_save` under two keys and reports one as unexpected.
    duplicates = {name.removesuffix("weight") + "modules_to_save.weight" for name in adapter.shapes}
    if keys := set(report.unexpected_keys) - duplicates:
        raise ValueError(f"{len(keys)} of its keys match no module, such as {min(keys)}")
    if keys := report.missing_keys:
        raise ValueError(f"the adapter lacks {len(keys)} weights of its target_modules, such as {min(keys)}")
    if is_resized and any(layer.weight[-1].isnan().any() for layer in _get_vocabulary_layers(module)):
        raise ValueError("the adapter extends the vocabulary, but lacks the new rows of the embedding or LM head")
    return peft_model


def _resize_vocabulary(module: Any, adapter: Adapter) -> bool:
    """Resize the embedding and LM head to the adapter's vocabulary, with NaN in new rows. Return True if resized."""
    size, base_size = get_vocabulary_size(adapter.shapes), len(module.get_input_embeddings().weight)
    if size in (None, base_size):
        return False
    module.resize_token_embeddings(size, mean_resizing=False)
    for layer in _get_vocabulary_layers(module):
        layer.weight[base_size:] = torch.nan
    return True


def _get_vocabulary_layers(module: Any) -> tuple[Any, Any]:
    return module.get_input_embeddings(), module.get_output_embeddings()


def _get_adapted_layers(peft_model: nn.Module) -> list[Any]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    return [layer for layer in peft_model.modules() if isinstance(layer, BaseTunerLayer)]


def _can_merge(peft_model: Any) -> bool:
    module = peft_model.get_base_model()
    if getattr(module.config, "quantization_config", None):
        return False
    layers = [] if module.dtype == torch.float32 else _get_adapted_layers(peft_model)
    return all(_measure_lost_update(layer) <= MAX_LOST_UPDATE_FRACTION for layer in layers)


def _measure_lost_update(layer: Any) -> float:
    """Return the fraction of the weight update that rounding the merged weights loses, measured along the update."""
    merged = copy.deepcopy(layer).float()
    merged.merge()
    weights: dict[str, Tensor] = dict(layer.get_base_layer().named_parameters())
    lost, squared_norm = 0.0, 0.0
    for name, exact in merged.get_base_layer().named_parameters():
        update = exact - weights[name]
        lost += float(((exact - exact.to(weights[name].dtype)) * update).sum())
        squared_norm += float(update.square().sum())
    return abs(lost) / squared_norm if squared_norm else 0.0


def _untie_adapted_weights(peft_model: nn.Module) -> None:
    """Copy each adapted weight that is tied, since merging into a tied embedding would also change the LM head."""
    use_counts = Counter(id(weight) for _, weight in peft_model.named_parameters(remove_duplicate=False))
    for layer in _get_adapted_layers(peft_model):
        base_layer = layer.get_base_layer()
        for name, weight in list(base_layer.named_parameters(recurse=False)):
            if use_counts[id(weight)] > 1:
                use_counts[id(weight)] -= 1
                setattr(base_layer, name, nn.Parameter(weight.clone(), requires_grad=False))
