"""Patched decoding against a whole transformers pass under one hook for each patch and token."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from layertap.pipelines.engine import Model, ModelError
from layertap.pipelines.engine.patches import Patch, Run
from layertap.pipelines.engine.patching import decode_patched

WATCHED = list(range(0, 300, 7))
SITE_MODULES = {"residual": "", "attention_output": "self_attn.o_proj", "mlp_output": "mlp"}


def decode_with_hooks(module, run, patch):
    """The decoded tokens, and the watched logits of the first step."""
    body = getattr(module.base_model, "language_model", module.base_model)
    blocks = next(m for m in body.modules() if isinstance(m, torch.nn.ModuleList))
    tokens, vectors, logits = [], [], []

    def apply_patch(x):
        x = x.clone()
        for step, vector in enumerate(vectors):
            x[0, len(run.tokens) - 1 + step] = torch.tensor(vector).to(x)
        return x

    if patch and patch.layer:
        target = blocks[patch.layer - 1].get_submodule(SITE_MODULES[patch.site])
        hook = target.register_forward_hook(lambda _, __, out: apply_patch(out))
    else:
        hook = blocks[0].register_forward_pre_hook(lambda _, args: (apply_patch(args[0]), *args[1:]))
    with hook:
        is_patching = patch is not None
        while len(tokens) < run.max_tokens and not (tokens and run.finished(tokens)):
            if is_patching := is_patching and len(tokens) < len(patch.vectors):
                vectors.append(patch.vectors[len(tokens)])
            logits.append(module(torch.tensor([[*run.tokens, *tokens]], device=module.device)).logits[0, -1])
            tokens.append(int(logits[-1].argmax()))
            is_patching = is_patching and tokens[-1] in patch.expected_token_ids[len(tokens) - 1]
    return tokens, logits[0][WATCHED].float().cpu()


def make_run(module, forward, length, seed):
    """Patches at every layer from another sequence. Some guides match every step, and others end the patch early."""
    rng = np.random.default_rng(seed)
    tokens, donor = (rng.integers(3, 290, n).tolist() for n in (length, 6))
    vectors = forward(module, donor)[0].numpy()
    guides = [[range(301)] * 3, [range(301), range(0, 301, 2), range(301)], [(), (), ()]]
    patches = [
        Patch(layer, vectors[layer, 3:], guides[(layer + i) % 3]) for i in (0, 1) for layer in range(len(vectors))
    ]
    return Run(tokens, patches, WATCHED, lambda decoded: decoded[-1] % 5 == 0, 4)


def assert_matches(model, module, runs):
    expected = [[decode_with_hooks(module, run, patch) for patch in (None, *run.patches)] for run in runs]
    assert len({tuple(tokens) for tokens, _ in expected[0]}) > 2, "the patches matter"
    for trials, run_expected in zip(decode_patched(model, runs), expected, strict=True):
        assert [trial.tokens for trial in trials] == [tokens for tokens, _ in run_expected]
        actual, logits = torch.tensor([trial.logits for trial in trials]), torch.stack([x for _, x in run_expected])
        torch.testing.assert_close(actual, logits, rtol=1e-4, atol=2e-4)


def test_the_fast_path_matches_hooks(architecture, device, engine, load_reference, forward):
    module = load_reference(architecture, device)
    # Run 0 exceeds the sliding window in its prefix, run 1 while decoding, and run 2 never.
    runs = [make_run(module, forward, length, seed) for seed, length in enumerate((20, 8, 1))]
    assert_matches(engine(architecture, device=device), module, runs)


@pytest.mark.parametrize(
    ("name", "is_supported"),
    [(name, True) for name in ("Llama 4", "Gemma 2", "GPT-2", "Qwen2.5-VL")] + [("Gemma 4 E", False)],
)
def test_stored_residuals_give_the_same_result(name, is_supported, engine, load_reference, forward):
    model, module, read_layers = engine(name), load_reference(name), []
    run = make_run(module, forward, 20, seed=0)
    residuals = forward(module, run.tokens)[0].numpy()

    def read_residuals(layer):
        read_layers.append(layer)
        return residuals[layer]

    assert_matches(model, module, [replace(run, read_residuals=read_residuals)])
    assert read_layers == (list(range(1, model.n_layers - 1)) if is_supported else [])


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("site", ["attention_output", "mlp_output"])
def test_sublayer_patches_match_hooks(site, fast, device, engine, load_reference, forward):
    module = load_reference("Llama", device)
    run = make_run(module, forward, 12, seed=0)
    run = replace(run, patches=[replace(patch, site=site) for patch in run.patches if patch.layer])
    assert_matches(engine("Llama", fast, device=device), module, [run])


@pytest.mark.parametrize("name", ["Gemma 2", "GPT-2", "OPT", "longrope"])
def test_the_plain_path_matches_hooks(name, engine, load_reference, forward):
    # LongRoPE changes its frequencies while run 0 decodes.
    runs = [make_run(load_reference(name), forward, length, seed) for seed, length in enumerate((23, 8, 1))]
    assert_matches(engine(name, False), load_reference(name), runs)


@pytest.mark.parametrize("fast", [True, False])
def test_a_small_memory_budget_gives_the_same_result(fast, engine, load_reference, forward, monkeypatch):
    monkeypatch.setattr(Model, "get_memory_budget", lambda *_: 250_000)
    runs = [make_run(load_reference("Llama"), forward, 12, seed) for seed in (0, 1)]
    assert_matches(engine("Llama", fast), load_reference("Llama"), runs)


def test_decoding_ends_with_the_context_and_a_missing_layer_is_rejected(engine):
    run = Run([5] * 255, [], [], lambda _: False, 9)
    assert len(next(decode_patched(engine("GPT-2"), [run]))[0].tokens) == 2
    with pytest.raises(ModelError, match="no layer 4"):
        next(decode_patched(engine("GPT-2"), [replace(run, patches=[Patch(4, np.zeros((1, 96), np.float32), [()])])]))
    patch = Patch(0, np.zeros((1, 96), np.float32), [()], "mlp_output")
    with pytest.raises(ModelError, match="no site 'mlp_output' at layer 0"):
        next(decode_patched(engine("GPT-2"), [replace(run, patches=[patch])]))
