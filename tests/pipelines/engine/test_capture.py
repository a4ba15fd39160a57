import pytest
import torch

from layertap.pipelines.engine import ModelError, capture, capturing, recurrent
from layertap.pipelines.engine.logits import summarize_logits


def compute_relative_errors(actual, expected):
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)


def assert_matches(result, reference, tokens, first, layers=slice(None)):
    residuals, logits = reference[0][layers, first:], reference[1][first:]
    assert compute_relative_errors(result["residuals"], residuals).max() < 1e-4
    logprobs = logits.log_softmax(1)
    probabilities = (result["top_logits"] - result["logsumexp"][:, None]).exp()
    assert compute_relative_errors(probabilities, logprobs.topk(5).values.exp()).max() < 1e-4
    assert compute_relative_errors(probabilities, logprobs.gather(1, result["top_ids"].long()).exp()).max() < 1e-4
    torch.testing.assert_close(result["logsumexp"], logits.logsumexp(1), rtol=1e-4, atol=1e-4)
    next_logprobs = [row[token] for row, token in zip(logprobs, tokens[first + 1 :], strict=False)]
    expected = torch.tensor([*next_logprobs, torch.nan])
    torch.testing.assert_close(result["next_logprob"], expected, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.filterwarnings("ignore:.*LongRoPE")
def test_matches_unbatched_transformers(any_case, device, engine, load_reference, forward, run_capture, sequences):
    model = engine(*any_case, device=device)
    references = [forward(load_reference(any_case[0], device), tokens) for tokens in sequences]
    last_positions = [len(tokens) - 1 for tokens in sequences]
    for starts in (
        [0] * len(sequences),
        last_positions,
        [last // (1 + i % 3) for i, last in enumerate(last_positions)],
    ):
        for arguments in zip(run_capture(model, sequences, starts), references, sequences, starts, strict=True):
            assert_matches(*arguments)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_error_is_at_most_twice_that_of_transformers(
    case, dtype, device, engine, load_reference, forward, run_capture, sequences
):
    # Few CPUs multiply float16 quickly, so the real model gets fewer tokens there.
    name, sequences = case[0], [s[: 12 if dtype == "float16" and "/" in case[0] else None] for s in sequences[1:4]]
    model = engine(*case, device=device, dtype=dtype)
    exact, rounded = (
        torch.cat([forward(load_reference(name, device, precision), tokens)[0] for tokens in sequences], dim=1)
        for precision in ("float32", dtype)
    )

    def is_within_bound():
        actual = torch.cat([result["residuals"] for result in run_capture(model, sequences, [0] * 3)], dim=1)
        return (
            compute_relative_errors(actual, exact).mean(1) <= 2 * compute_relative_errors(rounded, exact).mean(1)
        ).all()

    assert is_within_bound()
    if model.fast:
        model.packed_backend.pack_weights()
        assert is_within_bound()


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("layers", [[3, 0], [1], []])
def test_keeps_the_requested_layers(layers, fast, device, engine, run_capture, sequences):
    model, starts = engine("Llama", fast, device=device), [0] * len(sequences)
    for subset, full in zip(
        run_capture(model, sequences, starts, layers), run_capture(model, sequences, starts), strict=True
    ):
        torch.testing.assert_close(subset["residuals"], full["residuals"][layers])


def test_batches_stay_within_the_host_budget(
    device, engine, load_reference, forward, run_capture, sequences, monkeypatch
):
    monkeypatch.setattr(capturing, "MAX_BATCH_BYTES", 100_000)
    model, starts = engine("Mistral", device=device), [0] * len(sequences)
    batches = list(capture(model, sequences, starts, range(4), 5))
    assert 3 < len(batches) < len(sequences)
    assert all(batch.residuals.nbytes <= 100_000 or len(batch.indices) == 1 for batch in batches)
    for result, tokens in zip(run_capture(model, sequences, starts), sequences, strict=True):
        assert_matches(result, forward(load_reference("Mistral", device), tokens), tokens, 0)


def watch_tokens(model, callback):
    """Return a context in which `callback` receives the tokens of every pass."""
    embeddings = model.plain_backend.module.get_input_embeddings()
    return embeddings.register_forward_pre_hook(lambda _, args: callback(args[0].flatten()))


@pytest.mark.parametrize("fast", [True, False])
def test_top_k_zero_stops_at_the_deepest_layer(fast, device, engine, run_capture, sequences):
    model, starts = engine("Llama", fast, device=device), [0] * len(sequences)
    expected, backend = run_capture(model, sequences, starts, [2, 1]), model.plain_backend
    with (
        backend.blocks[2].register_forward_pre_hook(lambda *_: pytest.fail("the third block ran")),
        backend.module.lm_head.register_forward_pre_hook(lambda *_: pytest.fail("the head ran")),
    ):
        results = run_capture(model, sequences, starts, [2, 1], top_k=0)
    for result, full, tokens in zip(results, expected, sequences, strict=True):
        assert torch.equal(result["residuals"], full["residuals"])
        assert result["top_ids"].shape == result["top_logits"].shape == (len(tokens), 0)
        assert result["logsumexp"].isnan().all() and result["next_logprob"].isnan().all()


def test_recurrent_layers_expand_a_shared_prefix_in_bounded_groups(engine, run_capture, sequences, monkeypatch):
    model, prompts, sizes = engine("Qwen3.5"), [sequences[0] + (token,) for token in range(8)], []
    expected = run_capture(model, prompts, [95] * 8)
    monkeypatch.setattr(recurrent, "_MAX_GROUP_TOKENS", 300)
    projection = model.plain_backend.blocks[0].linear_attn.out_proj
    with projection.register_forward_pre_hook(lambda _, args: sizes.append(args[0].shape[:2])):
        actual = run_capture(model, prompts, [95] * 8)
    assert sizes == [(3, 96), (3, 96), (2, 96)]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_shared_prefixes_run_once(engine, run_capture, sequences):
    passes = []
    model = engine("Llama")
    with watch_tokens(model, passes.append):
        run_capture(model, sequences, [0] * len(sequences))
    prefixes = {tokens[: n + 1] for tokens in sequences for n in range(len(tokens))}
    assert sum(map(len, passes)) == len(prefixes)


def test_splits_a_batch_that_runs_out_of_memory(device, engine, load_reference, forward, run_capture, sequences):
    def allocate_too_much(tokens):
        if len(tokens) > 100:
            torch.empty(2**60, dtype=torch.uint8, device=device)

    model = engine("Llama", device=device)
    with watch_tokens(model, allocate_too_much):
        results = run_capture(model, sequences, [0] * len(sequences))
        with pytest.raises(ModelError, match="out of memory on one sequence of 101 tokens"):
            run_capture(model, [(5,) * 101], [0])
    for result, tokens in zip(results, sequences, strict=True):
        assert_matches(result, forward(load_reference("Llama", device), tokens), tokens, 0)


@pytest.mark.parametrize("vocabulary", [4096, 5003])
def test_top_logits_of_a_large_vocabulary(vocabulary, device):
    logits = torch.randn(6, vocabulary, generator=torch.Generator().manual_seed(0)).to(device) - 20
    logits[0, -5:] += 10
    rows = torch.arange(6, device=device)
    ids, values, _, _ = summarize_logits(logits, 8, rows, rows)
    assert torch.equal(ids.long(), logits.topk(8).indices)
    assert torch.equal(values, logits.topk(8).values)


@pytest.mark.parametrize(
    ("tokens", "layers", "top_k", "message"),
    [
        ((5, 301), [0], 5, "token id 301 is outside"),
        ((-1, 5), [0], 5, "token id -1 is outside"),
        ((5,) * 257, [0], 5, "context of 256"),
        ((), [0], 5, "no tokens"),
        ((5,), [4], 5, "no layer 4"),
        ((5,), [0], 302, "top 302"),
        ((5,), [], 0, "captures nothing"),
    ],
)
def test_rejects_invalid_arguments(tokens, layers, top_k, message, engine):
    with pytest.raises(ModelError, match=message):
        list(capture(engine("GPT-2"), [tokens], [0], layers, top_k))


def test_nothing_to_capture(engine):
    assert list(capture(engine("Llama"), [], [], [0], 5)) == []
