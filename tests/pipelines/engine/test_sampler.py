import dataclasses
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import TopPLogitsWarper

from layertap.pipelines.engine import Model, ModelError, Request, Sampler, paged_batch, plain_batch
from layertap.pipelines.engine.draw import derive_keys, draw_tokens
from layertap.pipelines.engine.kv_cache import PagedKVCache

STOPS = frozenset(range(10, 20))


def run_sampler(model, requests, temperature=1.0, top_p=0.9, max_new_tokens=70, stop_tokens=STOPS):
    sampler = Sampler(model, temperature, top_p, max_new_tokens, max(len(r.prompt) for r in requests), stop_tokens)
    for request in requests:
        sampler.add(request)
    finished = list(sampler.run())
    assert Counter(done.key for done in finished) == Counter(request.key for request in requests)
    return {done.key: done for done in finished}


def build_requests(prompts, samples):
    return [Request((i, j), p, 2**63 + 100 * i + j) for i, p in enumerate(prompts) for j in range(samples)]


def compute_nucleus(logits, temperature, top_p):
    return TopPLogitsWarper(top_p)(None, logits[None].float().cpu() / temperature)[0].softmax(0).double()


def assert_follows(tokens, probabilities):
    counts = torch.bincount(torch.tensor(tokens), minlength=len(probabilities))
    assert counts[probabilities == 0].sum() == 0
    expected = probabilities * len(tokens)
    assert (counts[expected > 15] > 0).all()
    # Pearson's statistic, with the rare tokens pooled, within five deviations of its mean.
    cells = [(c, e) for c, e in zip(counts[expected >= 5], expected[expected >= 5], strict=True)]
    cells.append((counts[expected < 5].sum(), expected[expected < 5].sum()))
    statistic = sum((count - mean) ** 2 / max(mean, 1) for count, mean in cells)
    assert len(cells) > 2
    assert statistic < len(cells) + 5 * (2 * len(cells)) ** 0.5


@pytest.mark.filterwarnings("ignore:.*LongRoPE")
def test_greedy_matches_generate(any_case, device, engine, load_reference, sequences):
    case = any_case
    model, module = engine(*case, device=device), load_reference(case[0], device)
    prompts, length = (sequences[1:5], 8) if "/" in case[0] else ([sequences[i] for i in (1, 2, 3, 5, 7)], 20)
    results = run_sampler(model, build_requests(prompts, 2), 0, 1, length, STOPS)
    for i, prompt in enumerate(prompts):
        expected = module.generate(
            torch.tensor([prompt], device=device),
            attention_mask=torch.ones(1, len(prompt), device=device),
            do_sample=False,
            max_new_tokens=length,
            eos_token_id=list(STOPS),
            pad_token_id=0,
            # With its cache, LongRoPE's keys go stale when the frequencies change.
            use_cache=case[0] != "longrope",
        )[0, len(prompt) :].tolist()
        for j in range(2):
            assert results[i, j].tokens == tuple(expected)
            assert results[i, j].truncated == (expected[-1] not in STOPS)


def test_tokens_follow_the_top_p_distribution(case, device, engine, load_reference, forward):
    prompt, n = (40, 41, 42), 400 if "/" in case[0] else 1500
    results = run_sampler(engine(*case, device=device), build_requests([prompt], n), 1.3, 0.6, max_new_tokens=1)
    _, logits = forward(load_reference(case[0], device), prompt)
    assert_follows([done.tokens[0] for done in results.values()], compute_nucleus(logits[-1], 1.3, 0.6))


def test_later_tokens_are_drawn_independently(device, engine, load_reference, forward):
    prompt = (40, 41, 42)
    results = run_sampler(engine("Llama", device=device), build_requests([prompt], 4000), 0.5, 0.9, 2, ())
    first, _ = Counter(done.tokens[0] for done in results.values()).most_common(1)[0]
    _, logits = forward(load_reference("Llama", device), (*prompt, first))
    second_tokens = [done.tokens[1] for done in results.values() if done.tokens[0] == first]
    assert_follows(second_tokens, compute_nucleus(logits[-1], 0.5, 0.9))


@pytest.mark.parametrize("top_p", [0.5, 0.8, 1.0])
def test_draw_keeps_transformers_nucleus_among_ties(top_p, device, engine):
    logits = torch.full((9001,), -9.0)
    logits[::90] = (torch.randn(101, generator=torch.Generator().manual_seed(0)) * 2).round() / 2
    keys = torch.from_numpy(derive_keys(np.arange(6000, dtype=np.uint64), np.zeros(6000, int)))
    tokens = draw_tokens(logits.expand(6000, -1), keys, 0.9, top_p)
    # Transformers' unstable sort leaves open which of the tokens tied at the edge are kept.
    expected = compute_nucleus(logits, 0.9, top_p).sort().values[logits.argsort(stable=True).argsort()]
    assert_follows(tokens.tolist(), expected)
    if device == "cuda":
        draw_on_gpu = engine("Llama", device=device).packed_backend.kernels.draw_tokens
        assert torch.equal(draw_on_gpu(logits.repeat(6000, 1).cuda(), keys.cuda(), 0.9, top_p).cpu(), tokens)


def test_a_sample_depends_on_its_seed_alone(architecture, device, engine, sequences, monkeypatch):
    model, requests = engine(architecture, device=device), build_requests(sequences[:5], 3)
    expected = run_sampler(model, requests)
    assert len({done.tokens for done in expected.values()}) == len(requests)
    assert expected == run_sampler(engine(architecture, False), requests)
    # With few rows, each finished one is replaced from another prompt.
    monkeypatch.setattr(paged_batch, "MAX_NUM_SEQS", {"cpu": 4, "cuda": 4})
    assert expected == run_sampler(model, requests[::-1])


@pytest.mark.parametrize("fast", [True, False])
def test_continuing_matches_one_longer_run(fast, device, engine, sequences):
    model, requests = engine("Mistral", fast, device=device), build_requests(sequences[:4], 3)
    short, long = run_sampler(model, requests, max_new_tokens=11), run_sampler(model, requests)
    rest = [dataclasses.replace(r, prefix=short[r.key].tokens) for r in requests if short[r.key].truncated]
    assert 0 < len(rest) < len(requests)
    assert short | run_sampler(model, rest) == long


@pytest.mark.parametrize("pages", [7, 12, 1000])
def test_requests_added_while_running_reuse_the_prefill(pages, device, engine, sequences, monkeypatch):
    model, prompts = engine("Qwen3", device=device), sequences[:5]
    expected = run_sampler(model, build_requests(prompts, 6))
    backend = model.packed_backend
    page_bytes = PagedKVCache.count_page_bytes(backend).total() * 64 // backend.page_size
    monkeypatch.setattr(Model, "get_memory_budget", lambda *_: pages * (page_bytes + 16 * model.vocabulary))
    prefilled, prefill = [], PagedKVCache.prefill
    monkeypatch.setattr(PagedKVCache, "prefill", lambda self, s, *rest: (prefilled.extend(s), prefill(self, s, *rest)))
    sampler, results = Sampler(model, 1.0, 0.9, 70, 95, STOPS), {}
    waiting = {request.key: request for request in build_requests(prompts, 6)}
    for key in [key for key in waiting if key[1] < 2]:
        sampler.add(waiting[key])
    for done in sampler.run():
        results[done.key] = done
        prompt = done.key[0]
        if (count := sum(key[0] == prompt for key in results)) in (2, 4):
            sampler.add(waiting[prompt, count])
            sampler.add(waiting[prompt, count + 1])
    assert results == expected
    assert sorted(prefilled) == sorted(prompt[:-1] for prompt in prompts)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_decodes_the_likeliest_tokens(
    architecture, dtype, device, engine, load_reference, forward, sequences
):
    prompt = sequences[2]
    model = engine(architecture, device=device, dtype=dtype)
    tokens = run_sampler(model, build_requests([prompt], 1), 0, 1, 30, ())[0, 0].tokens
    exact, rounded = (forward(load_reference(architecture, device, d), prompt + tokens)[1] for d in ("float32", dtype))
    shortfall = exact.amax(1)[len(prompt) - 1 : -1] - exact[range(len(prompt) - 1, len(exact) - 1), tokens]
    assert shortfall.max() <= 2 * (rounded - exact).abs().max()


def test_should_stop_ends_a_sample_and_keeps_its_last_token(device, engine, sequences):
    model, requests = engine("Llama", device=device), build_requests(sequences[:3], 2)
    expected = run_sampler(model, requests, max_new_tokens=40, stop_tokens=())
    sampler = Sampler(model, 1.0, 0.9, 40, 95, (), should_stop=lambda tokens: tokens[-1] % 4 == 0)
    for request in requests:
        sampler.add(request)
    results = list(sampler.run())
    assert sampler.tokens_drawn == sum(len(result.tokens) for result in results)
    for result in results:
        tokens = expected[result.key].tokens
        assert result.tokens == tokens[: 1 + next(i for i, token in enumerate(tokens) if token % 4 == 0)]
        assert not result.truncated


def test_short_sequences_of_a_longrope_model_take_the_fast_path(engine):
    requests, model = build_requests([(5, 6, 7), (8, 9)], 2), engine("longrope")
    with pytest.warns(match="over 24 tokens take the slower plain path"):
        long = run_sampler(model, requests, max_new_tokens=30, stop_tokens=())
    with warnings.catch_warnings(action="error"):
        short = run_sampler(model, requests, max_new_tokens=22, stop_tokens=())
    assert all(short[key].tokens == long[key].tokens[:22] for key in long)


def test_rejects_a_sample_that_could_exceed_the_context(engine):
    with pytest.raises(ModelError, match="200 tokens and up to 57 new ones exceed the model's context of 256"):
        run_sampler(engine("GPT-2"), build_requests([(5,) * 200], 1), max_new_tokens=57)


def test_a_long_prompt_runs_with_memory_for_only_one_sequence(engine, monkeypatch):
    model, requests = engine("Llama"), build_requests([(5,) * 200], 3)
    expected = run_sampler(model, requests, max_new_tokens=2)
    # The prompt takes four pages of 64 tokens, and a sequence reserves two pages and one row of logits.
    budget = 6 * PagedKVCache.count_page_bytes(model.packed_backend).total() + 16 * model.vocabulary
    monkeypatch.setattr(Model, "get_memory_budget", lambda *_: budget)
    assert run_sampler(model, requests, max_new_tokens=2) == expected


def test_raises_if_no_sample_fits(engine):
    with pytest.raises(ModelError, match="out of memory for one sample"):
        run_sampler(dataclasses.replace(engine("GPT-2"), memory_share=1e-9), build_requests([(5, 6)], 1))


@pytest.mark.parametrize("fast", [True, False])
def test_continues_with_half_the_rows_when_memory_runs_out(fast, device, engine, sequences, monkeypatch):
    model, requests = engine("Llama", fast, device=device), build_requests(sequences[1:4], 8)
    expected, sizes = run_sampler(model, requests, max_new_tokens=12), []
    batch_class = paged_batch.PagedBatch if fast else plain_batch.PlainBatch
    start_step, max_rows = batch_class.start_step, 3

    def fail_on_many_rows(batch, hooks):
        sizes.append(len(batch.sequences))
        if len(sizes) > 2 and len(batch.sequences) > max_rows:
            raise torch.OutOfMemoryError
        return start_step(batch, hooks)

    monkeypatch.setattr(batch_class, "start_step", fail_on_many_rows)
    assert run_sampler(model, requests, max_new_tokens=12) == expected
    assert sizes[2] > max_rows
    max_rows = 0
    with pytest.raises(ModelError, match="out of memory while sampling"):
        run_sampler(model, requests)
