"""Conversations from a file to token ids and roles."""

import json

import numpy as np
import polars as pl
import pytest
import transformers

from layertap.pipelines import InputError
from layertap.pipelines.api.study_files import parse_assignment
from layertap.store.token_batch import TokenBatch

QUESTION = {"role": "user", "content": "Q"}
TOOLS = [{"type": "function", "function": {"name": "add"}}]
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
TRANSCRIPT = [
    {"role": "developer", "content": "S"},
    {"role": "user", "content": " Q\n"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "5", "tool_call_id": "1"},
    {"role": "assistant", "content": "A", "thinking": "R"},
]


def build_reply(content="A", **fields):
    return {"role": "assistant", "content": content, **fields}


@pytest.mark.parametrize(
    ("name", "column", "expected"),
    [
        ("content_parts.jsonl", "messages", {"user": "Is snow warm?", "assistant": "No."}),
        ("sharegpt.jsonl", "text", {"user": "hi", "assistant": "yo"}),
        ("messages.csv", "text", {"user": "hi", "assistant": "a"}),
        ("thinking.jsonl", "text", {"reasoning": "LOST", "assistant": "a"}),
        (
            "tool_transcript.jsonl",
            "messages",
            {"tool": "state: on", "assistant": "I will read the sensor.Yes, it is on."},
        ),
        ("tools_column.jsonl", "messages", {"reasoning": "Add.", "assistant": "5"}),
    ],
)
def test_each_format_gets_its_roles(prepare_store, decode_rows, make_model, name, column, expected):
    store = prepare_store(name, model=make_model(), text=column)
    assert {role: decode_rows(store, role)[0] for role in expected} == expected
    assert '"role"' not in decode_rows(store)[0]
    assert "'type'" not in decode_rows(store)[0]


@pytest.mark.parametrize("extension", ["jsonl", "parquet", "csv"])
def test_token_ids_equal_apply_chat_template(prepare_store, decode_rows, make_model, tmp_path, extension):
    model, path = make_model(), tmp_path / f"agent.{extension}"
    other_call = {"type": "function", "function": {"name": "neg", "arguments": {"x": 1}}}
    conversations = [TRANSCRIPT, [QUESTION, build_reply("", tool_calls=[other_call])]]
    rows = [{"messages": messages, "tools": TOOLS} for messages in conversations]
    path.with_suffix(".jsonl").write_text("\n".join(map(json.dumps, rows)))
    if extension == "parquet":
        pl.read_ndjson(path.with_suffix(".jsonl")).write_parquet(path)
    elif extension == "csv":
        pl.DataFrame([{key: json.dumps(value) for key, value in row.items()} for row in rows]).write_csv(path)
    store = prepare_store(path, model=model, text="messages")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    expected = [tokenizer.apply_chat_template(messages, tools=TOOLS)["input_ids"][:-1] for messages in conversations]
    assert store.sequences().collect()["token_ids"].to_list() == expected
    assert [decode_rows(store, role)[0] for role in ("system", "user", "tool", "reasoning")] == ["S", "Q", "5", "R"]
    assert decode_rows(store, "assistant") == ['add{"a": 2, "b": 3A', 'neg{"x": 1}</call>']


def test_openai_and_anthropic_tool_calls_render_identically(prepare_store, decode_rows, make_model):
    serialized = CALL | {"function": {"name": "add", "arguments": '{"a":2,"b":3}'}}
    openai = [QUESTION, build_reply(None, tool_calls=[serialized]), {"role": "tool", "content": "5"}]
    anthropic = [
        QUESTION,
        build_reply([{"type": "tool_use", "id": "1", "name": "add", "input": {"a": 2, "b": 3}}]),
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "5"}]},
    ]
    store = prepare_store([{"m": openai}, {"m": anthropic}], model=make_model(), text="m")
    expected = (
        '<s><turn>user\nQ</s><turn>assistant\n<call>add{"a": 2, "b": 3}</call></s><turn>tool\n5</s><turn>assistant\n'
    )
    assert decode_rows(store) == [expected] * 2


def test_row_template_kwargs_override_the_setting(prepare_store, decode_rows, make_model):
    rows = [{"q": "Q", "g": 1, "chat_template_kwargs": {"enable_thinking": True}}, {"q": "Q", "g": 1}]
    for assignment in ("chat_template_kwargs.enable_thinking=false", "chat_template_kwargs={enable_thinking: false}"):
        settings = dict([parse_assignment(assignment)])
        assert list(settings.values()) in ([False], [{"enable_thinking": False}])
    store = prepare_store(
        rows, dict([parse_assignment("chat_template_kwargs.enable_thinking=false")]), make_model(), prompt="q", gold="g"
    )
    assert [text.partition("assistant\n")[2] for text in decode_rows(store)] == ["", "<think></think>"]


def test_editing_the_tools_column_changes_the_tokens(prepare_store, decode_rows, make_model):
    model = make_model()
    assert '"add"' in decode_rows(prepare_store([{"m": [QUESTION], "tools": TOOLS}], model=model, text="m"))[0]
    assert '"add"' not in decode_rows(prepare_store([{"m": [QUESTION], "tools": "hammer"}], model=model, text="m"))[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"m": [QUESTION, build_reply(reasoning="R")]}, "omits the reasoning of message 2"),
        ({"m": [QUESTION, build_reply(reasoning="R"), QUESTION]}, "omits the reasoning of message 2"),
        ({"m": [QUESTION, build_reply(tool_calls=[CALL])]}, "omits a tool call of message 2"),
        ({"m": [QUESTION], "tools": TOOLS}, "does not render `tools`"),
        ({"m": [QUESTION], "chat_template_kwargs": {"tokenize": True}}, "cannot set 'tokenize'"),
        ({"m": [{"role": "user", "content": [{"type": "image_url"}]}]}, "'image_url' has no text"),
        ({"m": repr([QUESTION])}, "a list of messages in JSON"),
    ],
)
def test_content_that_cannot_reach_the_model_is_rejected(prepare_store, row, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        prepare_store([row], text="m")


def test_content_that_the_template_drops_by_design_is_reported(prepare_store, make_model):
    rows = [{"m": [QUESTION, build_reply(str(i), reasoning_content="R"), QUESTION]} for i in range(3)]
    with pytest.warns(UserWarning, match="drops") as warnings:
        prepare_store(rows, {"chat_template_kwargs": {"enable_thinkng": False}}, make_model(), text="m")
    first, second = (str(warning.message) for warning in warnings)
    assert first.endswith("drops the chat_template_kwargs key 'enable_thinkng'")
    assert "line 1 (and 2 more)" in second
    assert second.endswith("drops the reasoning of earlier turns")


CHANNEL_TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}{{ '.final' if m.role == 'assistant' }}:{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant{% endif %}"
)


@pytest.mark.parametrize(
    ("prefill", "framing", "ending", "in_reasoning"),
    [
        ("It is", "chat", "<turn>assistant.final:It is", False),
        ("<think>\nLet me work through this", "chat", "<turn>assistant<think>\nLet me work through this", True),
        (" It is", "raw", "<s>Q It is", False),
    ],
)
def test_prefill_ends_the_prompt(prepare_store, decode_rows, make_model, prefill, framing, ending, in_reasoning):
    settings = {"prefill": prefill, "framings": framing}
    store = prepare_store([{"q": "Q", "g": 1}], settings, make_model(CHANNEL_TEMPLATE), prompt="q", gold="g")
    assert decode_rows(store)[0].endswith(ending)
    assert store.read_inputs(store.list_datasets()[0])["in_reasoning"].item() == in_reasoning


@pytest.mark.parametrize(
    ("prefill", "completion", "expected"),
    [
        (None, "<think>R</think>A", "<think>R</think>"),
        (None, "<think>R", "<think>R"),
        (None, "A <think> tag", ""),
        ("<think>", "R</think>A", "R</think>"),
        ("<think>", "R", "R"),
    ],
)
def test_a_reasoning_block_in_a_completion_has_the_role_reasoning(prepare_store, prefill, completion, expected):
    store = prepare_store(
        [{"q": "Q", "g": 1, "c": completion}], {"prefill": prefill}, prompt="q", gold="g", completions="c"
    )
    samples = store.samples().collect()
    positions = np.arange(samples["prompt_length"].item(), samples["n_tokens"].item())
    batch = TokenBatch(store.list_datasets()[0], samples, np.zeros_like(positions), positions)
    vocabulary = store.read_vocabulary(samples["model"].item())
    generated = pl.DataFrame({name: batch.compute_column(name, vocabulary) for name in ("role", "token")})
    assert "".join(generated.filter(role="reasoning")["token"]) == expected
    assert "".join(generated.filter(role="assistant")["token"]) == completion.removeprefix(expected)
