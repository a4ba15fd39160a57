"""Completions in batch responses and evaluation logs."""

import json

import polars as pl
import pytest

from layertap.pipelines import InputError

COLUMNS = {"prompt": "q", "gold": "g", "completions": "out"}
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 7}'}}


def build_response(*choices):
    return {"status_code": 200, "body": {"choices": list(choices), "usage": {"total_tokens": 26}}}


def build_choice(content, finish_reason="stop", index=0, **fields):
    message = {"role": "assistant", "content": content, "tool_calls": [], **fields}
    return {"index": index, "message": message, "finish_reason": finish_reason}


def build_rows(*cells):
    return [{"q": "Q", "g": 18, "out": cell} for cell in cells]


def get_samples(store):
    return store.samples().select("text", "truncated").collect().rows()


def test_a_batch_file_gives_its_messages_and_finish_reasons(prepare_store):
    store = prepare_store("batch_output.jsonl", prompt="question", gold="answer", completions="response")
    assert get_samples(store) == [("There are 18 eggs.", False), ("One tray has 6, so three have", True)]


@pytest.mark.parametrize("extension", ["jsonl", "csv", "parquet"])
def test_choices_keep_their_order_and_failed_requests_are_counted(prepare_store, tmp_path, extension):
    cells = [
        build_response(build_choice("b", "abort", index=1), build_choice("a")),
        None,
        {"status_code": 429, "body": {"error": {"message": "Limit 18"}}},
        build_response({"index": 0, "text": "c", "finish_reason": "content_filter"}),
    ]
    path = tmp_path / f"batch.{extension}"
    path.with_suffix(".jsonl").write_text("\n".join(map(json.dumps, build_rows(*cells))))
    if extension == "parquet":
        pl.read_ndjson(path.with_suffix(".jsonl")).write_parquet(path)
    elif extension == "csv":
        pl.DataFrame(build_rows(*(cell and json.dumps(cell) for cell in cells))).write_csv(path)
    with pytest.warns(UserWarning, match="2 failed requests are skipped"):
        assert get_samples(prepare_store(path, **COLUMNS)) == [("a", False), ("b", True), ("c", True)]


@pytest.mark.parametrize(
    ("response", "field"),
    [
        ({"content": [{"type": "text", "text": "18"}], "stop_reason": "end_turn"}, "content.0.text"),
        ({"response": "18", "done_reason": "stop", "eval_count": 26}, "response"),
        ({"text": "18", "meta_info": {"finish_reason": {"type": "stop"}}}, "text"),
        ({"role": "assistant", "content": "18"}, "content"),
    ],
)
def test_another_serialized_response_needs_a_dotted_name(prepare_store, response, field):
    rows = build_rows(json.dumps(response))
    with pytest.raises(InputError, match="dotted name"):
        prepare_store(rows, **COLUMNS)
    assert get_samples(prepare_store(rows, **COLUMNS | {"completions": f"out.{field}"})) == [("18", False)]


def test_the_responses_api_is_read(prepare_store):
    output = [
        {"type": "reasoning", "summary": []},
        {"type": "message", "content": [{"type": "output_text", "text": "18"}]},
    ]
    bodies = [{"object": "response", "status": status, "output": output} for status in ("completed", "incomplete")]
    rows = build_rows(*({"status_code": 200, "body": body} for body in bodies))
    assert get_samples(prepare_store(rows, **COLUMNS)) == [("18", False), ("18", True)]


def test_reasoning_and_tool_calls_are_teacher_forced_but_a_call_is_not_labelled(prepare_store, decode_rows, make_model):
    choices = [build_choice("18", reasoning_content="R"), build_choice("Wait.", "tool_calls", 1, tool_calls=[CALL])]
    store = prepare_store(build_rows(build_response(*choices)), model=make_model(), **COLUMNS)
    assert decode_rows(store, column="completion_ids") == [
        "<think>\nR\n</think>\n\n18",
        'Wait.<call>add{"a": 7}</call>',
    ]
    assert get_samples(store) == [("<think>\nR\n</think>\n\n18", False), ("Wait.", False)]


def test_a_tool_call_that_the_template_cannot_render_is_reported(prepare_store):
    rows = build_rows(build_response(build_choice(None, "tool_calls", tool_calls=[CALL])))
    with (
        pytest.warns(UserWarning, match="empty completions"),
        pytest.warns(UserWarning, match="renders tool_calls, so they are dropped"),
    ):
        assert get_samples(prepare_store(rows, **COLUMNS)) == [("", False)]


@pytest.mark.parametrize(
    "cell",
    [
        {"text": "18", "tokens": 26},
        {},
        [{"text": "18"}],
        {"index": 0, "text": "18", "message": "ok"},
        [{"role": "assistant", "content": "18"}],
        json.dumps([{"role": "assistant", "content": "18"}]),
        repr(build_response(build_choice("18"))),
        "ChatCompletion(choices=[Choice(finish_reason='stop')], total_tokens=26)",
        [[["-1.5", "False"]], [["-2.5", "True"]]],
        [["-1.5", "False"]],
    ],
    ids=str,
)
def test_other_structures_are_rejected(prepare_store, cell):
    with pytest.raises(InputError, match=r"line 1: .*(a completion must be a text|log-likelihood)"):
        prepare_store(build_rows(cell), **COLUMNS)


@pytest.mark.parametrize("item", [{"type": "message", "content": ["18"]}, {"type": "reasoning", "content": "R"}])
def test_output_content_that_is_not_a_list_of_objects_is_rejected(prepare_store, item):
    with pytest.raises(InputError, match=r"line 1: .*must be a list of JSON objects"):
        prepare_store(build_rows({"object": "response", "status": "completed", "output": [item]}), **COLUMNS)


def test_generated_json_is_read_as_text(prepare_store):
    texts = ['{"answer": 18}', '{"status_code": 404}', '{"choices": ["a", "b"]}']
    assert get_samples(prepare_store(build_rows(*texts), **COLUMNS)) == [(text, False) for text in texts]


def test_a_harness_log_gives_each_sample_once(prepare_store):
    store = prepare_store("harness_samples.jsonl", prompt="doc.question", gold="target", completions="resps")
    assert store.samples().select("prompt", "text", "gold").collect().rows() == [
        ("A tray holds 6 eggs. How many eggs are on 3 trays?", "6 * 3 = 18\n#### 18", 18)
    ]


@pytest.mark.parametrize("other_cell", [["18"], [5, 9]])
def test_an_empty_list_is_reported_as_an_empty_completion(prepare_store, other_cell):
    with pytest.warns(UserWarning, match="line 2: 1 empty completions"):
        assert get_samples(prepare_store(build_rows(other_cell, []), **COLUMNS))[1] == ("", False)
