from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch

from layertap.pipelines.engine import ModelError, Site, load_model
from layertap.pipelines.engine.sites import get_hidden_states, residual_site
from layertap.pipelines.engine.transformers_backend import TransformersBackend

SUBLAYER_SITES = ("attention_output", "mlp_output")
# From each architecture's source: the children of a block whose outputs it adds to the residual stream.
DEFAULT_CHILDREN = (
    ("self_attn", "attn", "attention", "linear_attn", "mamba", "conv"),
    ("mlp", "feed_forward", "block_sparse_moe", "shared_mlp", "fc2"),
)
POST_NORM_CHILDREN = (("post_attention_layernorm",), ("post_feedforward_layernorm",))
POST_NORM_MODELS = ("Gemma", "OLMo 2", "OLMo 3")
MISSING_SITES = {"Mamba-2": ["mlp_output"], "BLOOM": SUBLAYER_SITES}


def compute_expected_sites(name, module, tokens):
    """Return [sites, blocks, tokens, width] from plain forward hooks."""
    blocks = TransformersBackend(module).blocks
    expected = torch.zeros(2, len(blocks), len(tokens), module.get_input_embeddings().weight.shape[1])

    def add_output(target, multiplier, _, __, output):
        target += multiplier * get_hidden_states(output).cpu().view_as(target)

    children = POST_NORM_CHILDREN if name.startswith(POST_NORM_MODELS) else DEFAULT_CHILDREN
    with ExitStack() as handles:
        for targets, names in zip(expected, children, strict=True):
            for target, block in zip(targets, blocks, strict=True):
                for child in filter(None, (getattr(block, child_name, None) for child_name in names)):
                    hook = partial(add_output, target, getattr(block, "residual_multiplier", 1))
                    handles.enter_context(child.register_forward_hook(hook))
        module(torch.tensor([tokens], device=module.device))
    return expected


@pytest.mark.filterwarnings("ignore:.*LongRoPE")
def test_sites_match_hooks_and_sum_to_the_residual(any_case, device, engine, load_reference, run_capture, sequences):
    name, model = any_case[0], engine(*any_case, device=device)
    if name in MISSING_SITES:
        for site in MISSING_SITES[name]:
            with pytest.raises(ModelError, match=f"no site '{site}' at layer 1"):
                run_capture(model, sequences[:1], [0], [Site(site, 1)])
        return
    layers, sequences = range(1, model.n_layers), [sequences[5], sequences[5][:8] + sequences[1]]
    sites = [*range(model.n_layers), *(Site(site, layer) for site in SUBLAYER_SITES for layer in layers)]
    for result, tokens in zip(run_capture(model, sequences, [0, 0], sites), sequences, strict=True):
        residuals, sublayers = result["residuals"].split([model.n_layers, 2 * len(layers)])
        sublayers = sublayers.unflatten(0, (2, -1))
        expected = compute_expected_sites(name, load_reference(name, device), tokens)
        assert ((sublayers - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 1e-4
        if name != "Gemma 4 E":  # Its blocks also add per-layer embeddings.
            error = residuals[:-1] + sublayers.sum(0) - residuals[1:]
            assert (error.norm(dim=-1) / residuals[1:].norm(dim=-1)).max() < 1e-5


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_finds_the_same_sublayers(case, dtype, engine):
    def describe_sublayers(model):
        names = {module: name for name, module in model.plain_backend.module.named_modules()}
        sublayers = model.plain_backend.sublayers
        return {site: [(names[term.module], term.multiplier) for term in terms] for site, terms in sublayers.items()}

    assert describe_sublayers(engine(*case, dtype=dtype)) == describe_sublayers(engine(*case))


def test_sites_precede_gemma4s_layer_scalar(checkpoint, run_capture, sequences):
    model = load_model(checkpoint("Gemma 4"), device="cpu", dtype="float32")
    model.plain_backend.blocks[0].layer_scalar.fill_(0.3)
    [result] = run_capture(model, sequences[1:2], [0], [0, *(Site(site, 1) for site in SUBLAYER_SITES), 1])
    torch.testing.assert_close(0.3 * result["residuals"][:3].sum(0), result["residuals"][3], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["Llama", "Granite 4"])
def test_an_edit_of_a_site_reaches_the_residual(name, engine):
    def run_first_block(hooks):
        outputs = []
        engine(name).plain_backend.forward(torch.tensor([[5, 6]]), {residual_site(1): outputs.append, **hooks})
        return outputs[0]

    edited = run_first_block({Site("mlp_output", 1): lambda x: x.add_(2)})
    torch.testing.assert_close(edited, run_first_block({}) + 2, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fast", [True, False])
def test_keeps_scattered_positions(fast, device, engine, run_capture, sequences):
    model, sequences = engine("Llama", fast, device=device), [sequences[0], sequences[2], sequences[2][::-1]]
    positions = [np.array([0, 3, 4, 94]), np.array([7]), np.array([2, 50, 51])]
    results, full_results = run_capture(model, sequences, positions), run_capture(model, sequences, [0] * 3)
    for result, full, kept in zip(results, full_results, positions, strict=True):
        expected = {name: x[:, kept] if name == "residuals" else x[kept] for name, x in full.items()}
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
