import dataclasses
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import pytest
import torch

from layertap.pipelines.engine import ModelError, Request, Sampler, Steering, capture
from layertap.pipelines.engine.paged_batch import PagedBatch
from layertap.pipelines.engine.transformers_backend import TransformersBackend


def build_steerings(model):
    a, b = np.random.default_rng(0).standard_normal((2, model.width), np.float32)
    scale = float(next(capture(model, [(5, 6, 7)], [1], [1], 0)).residuals.std())
    return [
        Steering(a, 1, scale),
        Steering(a, 1, -2 * scale),
        Steering(b, 0, scale),
        Steering(b, model.n_layers - 2, 4 * scale, completion_only=True),
        Steering(a, None),
    ]


@contextmanager
def steer_with_hooks(module, steering, prompt_length):
    """Apply `steering` as a user would, with forward hooks that return new tensors."""
    direction = torch.from_numpy(steering.direction).to(module.device)

    def edit_residual(x):
        unit = direction / direction.norm()
        edited = x - (x @ unit)[..., None] * unit if steering.layer is None else x + steering.scale * direction
        start = prompt_length - 1 if steering.completion_only and x.shape[1] > 1 else 0
        return torch.cat([x[:, :start], edited[:, start:]], 1)

    def edit_output(_, __, output):
        return edit_residual(output) if isinstance(output, torch.Tensor) else (edit_residual(output[0]), *output[1:])

    blocks = TransformersBackend(module).blocks
    with ExitStack() as handles:
        if steering.layer in (0, None):
            handles.enter_context(
                blocks[0].register_forward_pre_hook(lambda _, args: (edit_residual(args[0]), *args[1:]))
            )
        for layer, block in enumerate(blocks, 1):
            if steering.layer in (layer, None):
                handles.enter_context(block.register_forward_hook(edit_output, prepend=True))
        yield


def run_sampler(model, requests, max_new_tokens, temperature=0.0):
    steerings = list({request.steering for request in requests} - {None})
    max_prompt_tokens = max(len(request.prompt) for request in requests)
    sampler = Sampler(model, temperature, 1, max_new_tokens, max_prompt_tokens, (), steerings=steerings)
    for request in requests:
        sampler.add(request)
    return {finished.key: finished.tokens for finished in sampler.run()}


@pytest.mark.filterwarnings("ignore:.*LongRoPE")
def test_mixed_batch_matches_hooked_generate(any_case, device, engine, load_reference, sequences):
    model, module, prompt = engine(*any_case, device=device), load_reference(any_case[0], device), sequences[5]
    steerings, token_count = build_steerings(model), 5
    results = run_sampler(model, [Request(s, prompt, 0, steering=s) for s in (None, *steerings)], token_count)
    tokens = torch.tensor([prompt], device=device)
    options = {"do_sample": False, "max_new_tokens": token_count, "eos_token_id": [], "pad_token_id": 0}
    generate = partial(module.generate, tokens, attention_mask=torch.ones_like(tokens), **options)
    assert results[None] == tuple(generate()[0, len(prompt) :].tolist())
    for steering in steerings:
        with steer_with_hooks(module, steering, len(prompt)):
            assert results[steering] == tuple(generate()[0, len(prompt) :].tolist())
    assert len(set(results.values())) > 1


def test_steerings_share_one_batch_and_scale_zero_changes_nothing(device, engine, sequences, monkeypatch):
    model, row_counts, start_step = engine("Llama", device=device), [], PagedBatch.start_step
    unsteered = [Request(index, prompt, index) for index, prompt in enumerate(sequences)]
    expected, steerings = run_sampler(model, unsteered, 10, temperature=1), build_steerings(model)
    steerings.append(zero := dataclasses.replace(steerings[0], scale=0))
    monkeypatch.setattr(PagedBatch, "start_step", lambda b, h: row_counts.append(len(b.sequences)) or start_step(b, h))
    requests = [dataclasses.replace(r, key=(r.key, s), steering=s) for r in unsteered for s in steerings]
    results = run_sampler(model, requests, 10, temperature=1)
    assert row_counts == [len(requests)] * 10
    assert {index: results[index, zero] for index in expected} == expected


@pytest.mark.parametrize("fast", [True, False])
def test_a_continued_sample_keeps_its_steering(fast, device, engine, sequences):
    model = engine("Llama", fast, device=device)
    requests = [Request(s, sequences[5], 1, steering=s) for s in build_steerings(model)]
    expected = run_sampler(model, requests, 14, temperature=1)
    continued = [dataclasses.replace(request, prefix=expected[request.key][:6]) for request in requests]
    assert run_sampler(model, continued, 14, temperature=1) == expected


@pytest.mark.parametrize("fast", [True, False])
def test_capture_matches_a_hooked_pass(fast, device, engine, load_reference, forward, run_capture, sequences):
    model, module = engine("Llama", fast, device=device), load_reference("Llama", device)
    # Equal tokens, of which the steering edits different positions.
    sequences, prompt_lengths = [sequences[5]] * 2, [4, 9]
    for steering in build_steerings(model):
        results = run_capture(model, sequences, [0, 0], steering=steering, prompt_lengths=prompt_lengths)
        for result, tokens, prompt_length in zip(results, sequences, prompt_lengths, strict=True):
            with steer_with_hooks(module, steering, prompt_length):
                residuals, logits = forward(module, tokens)
            torch.testing.assert_close(result["residuals"][1:], residuals[1:], rtol=1e-4, atol=1e-4)
            expected = logits.log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
            torch.testing.assert_close(result["next_logprob"][:-1], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("direction", "layer", "message"),
    [(np.ones(95), 1, "width is 96"), (np.zeros(96), None, "nonzero"), (np.ones(96), 4, "no layer 4")],
)
def test_rejects_an_invalid_steering(direction, layer, message, engine):
    with pytest.raises(ModelError, match=message):
        Sampler(engine("Llama"), 0, 1, 1, 1, (), steerings=[Steering(direction, layer)])
