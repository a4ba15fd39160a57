"""Token offsets against the bytes of each token, and `positions=span:COLUMN`."""

import itertools
import unicodedata

import polars as pl
import pytest
import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from layertap.pipelines import InputError
from layertap.pipelines.datasets.stop_strings import StopStrings
from layertap.pipelines.datasets.tokenizer import Tokenizer

TEXTS = ["a  b\n c ", "東京は日本の首都", "x 👩‍👩‍👧😀y", "नमस्ते مرحبا", 'é "q"\\\tz']
QUESTION = {"role": "user", "content": "Q"}


def build_byte_level_tokenizer(trim_offsets=False, normalizer=None):
    """Its merges include tokens that end inside a character, and one that joins parts of two characters."""
    pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    emoji, kanji = (pre_tokenizer.pre_tokenize_str(text)[0][0] for text in (" 👩", "東京"))
    merges = [("Ġ", "b"), tuple(emoji[:2]), tuple(kanji[2:4])]
    pieces = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Backend(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer, backend.decoder, backend.normalizer = pre_tokenizer, decoders.ByteLevel(), normalizer
    backend.post_processor = processors.ByteLevel(add_prefix_space=False, trim_offsets=trim_offsets)
    return wrap_backend(backend), [len(piece) for piece in pieces]


def build_byte_fallback_tokenizer():
    pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "a", "b"]
    backend = Backend(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return wrap_backend(backend), [1] * len(pieces)


def wrap_backend(backend):
    return Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"), "2027-01-01")


def compute_expected_offsets(text, byte_counts):
    """Return the range of the characters to which each token's bytes belong."""
    character_indices = [index for index, character in enumerate(text) for _ in character.encode()]
    starts = [sum(byte_counts[:index]) for index in range(len(byte_counts) + 1)]
    return [[character_indices[a], character_indices[b - 1] + 1] for a, b in itertools.pairwise(starts)]


@pytest.mark.parametrize(
    "build_tokenizer",
    [build_byte_level_tokenizer, lambda: build_byte_level_tokenizer(trim_offsets=True), build_byte_fallback_tokenizer],
    ids=["byte level", "trimmed", "byte fallback"],
)
def test_offsets_cover_the_characters_of_each_token_when_encoding_and_decoding(build_tokenizer):
    tokenizer, byte_counts = build_tokenizer()
    for text, encoding in zip(TEXTS, tokenizer.encode_texts(TEXTS), strict=True):
        expected = compute_expected_offsets(text, [byte_counts[token_id] for token_id in encoding.token_ids])
        assert encoding.offsets.tolist() == expected
        assert list(map(list, tokenizer.encode_continuation(text)[1].offsets)) == expected
        sample = StopStrings(tokenizer, []).decode([*encoding.token_ids, 0], truncated=False)
        assert list(map(list, sample.offsets)) == [*expected, [0, 0]]


def test_a_sample_that_ends_inside_a_character_or_a_stop_string_has_offsets_within_its_text():
    tokenizer, _ = build_byte_level_tokenizer()
    token_ids = tokenizer.encode_continuation("a😀;;")[0]
    truncated = StopStrings(tokenizer, []).decode(token_ids[:3], truncated=True)
    assert (truncated.text, truncated.offsets) == ("a\ufffd", [(0, 1), (1, 2), (1, 2)])
    offsets = StopStrings(tokenizer, [";;"]).decode(token_ids, truncated=False).to_columns()["completion_offsets"]
    assert offsets == [{"start": 0, "end": 1}, *[{"start": 1, "end": 2}] * 4, None, None]


def test_characters_that_normalization_merges_belong_to_the_merged_tokens():
    tokenizer, _ = build_byte_level_tokenizer(normalizer=normalizers.NFC())
    [latin, hangul] = tokenizer.encode_texts([unicodedata.normalize("NFD", text) for text in ("éx é", "한")])
    assert latin.offsets.tolist() == [[0, 2], [0, 2], [2, 3], [3, 4], [4, 6], [4, 6]]
    assert hangul.offsets.tolist() == [[0, 3]] * 3


def slice_by_offsets(store, column="text"):
    """Return the slices of the first row's text at its tokens' offsets, and those tokens."""
    row = store.read_inputs(store.list_datasets()[-1]).row(0, named=True)
    pieces = store.read_vocabulary(store.list_datasets()[-1].model)["token"].gather(row["token_ids"])
    pairs = [(row[column][o["start"] : o["end"]], p) for o, p in zip(row["token_offsets"], pieces, strict=True) if o]
    return tuple(map(list, zip(*pairs, strict=True)))


@pytest.mark.parametrize(
    ("settings", "column", "expected"),
    [
        ({}, "text", " a b\n"),
        ({"instruction": "a b"}, "text", " a b\n"),
        ({"instruction": "a b", "framings": "chat"}, "text", "a b"),
        ({"instruction": "a b", "prefill": "a b"}, "prompt", " a b"),
        ({"prefill": "a b", "framings": "raw"}, "prompt", " a b\n"),
    ],
)
def test_offsets_refer_to_the_input_text_in_every_framing(prepare_store, settings, column, expected):
    slices, tokens = slice_by_offsets(prepare_store([{"t": " a b\n"}], settings, **{column: "t"}), column)
    assert slices == tokens == list(expected)


@pytest.mark.parametrize("content_filter", ["trim", "tojson", "replace('\\n', '\\n\\n')"])
def test_offsets_of_a_conversation_refer_to_its_json(prepare_store, make_model, content_filter):
    template = "{% for m in messages %}<turn>{{ m.content | FILTER }}</s>{% endfor %}".replace("FILTER", content_filter)
    parts = [{"type": "text", "text": "text"}, {"type": "text", "text": 'b"c'}]
    messages = [{"role": "system", "content": " user"}, {"role": "user", "content": parts}]
    slices, _ = slice_by_offsets(prepare_store([{"m": messages}], model=make_model(template), text="m"))
    quote_count = 2 if content_filter == "tojson" else 1  # Both tokens of an escaped quote refer to the quote.
    assert [text for text in slices if text != " "] == [*"usertextb", *['\\"'] * quote_count, "c"]


def get_span_tokens(store):
    """Return, for each sequence, the text of each range of positions that capture would store."""
    dataset = store.list_datasets()[-1]
    pieces, texts = store.read_vocabulary(dataset.model)["token"], []
    for _, sequences in store.iterate_missing_captures(dataset):
        for token_ids, ranges in sequences.select("token_ids", "ranges").rows():
            texts.append(["".join(pieces.gather(token_ids[r["first"] : r["stop"]])) for r in ranges])
    return texts


@pytest.mark.parametrize("extension", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["007", "12"], ["007", "12"]),
        (["[2, 5]", "(0, 1)"], ["007", "x"]),
        (["2:5", "0:1"], ["007", "x"]),
        (["3:4", "1:2"], ["3:4", "1:2"]),
    ],
)
def test_a_span_is_a_substring_or_a_range(prepare_store, tmp_path, extension, cells, expected):
    rows, path = pl.DataFrame({"t": ["a 007 3:4", "x 12 1:2"], "Key Word": cells}), tmp_path / f"f.{extension}"
    getattr(rows, f"write_{extension.replace('jsonl', 'ndjson')}")(path)
    store = prepare_store(path, {"positions": "span:key_word", "instruction": "007"}, text="t")
    assert get_span_tokens(store) == [[text] for text in expected]


def test_nested_cells_contain_several_spans_and_do_not_change_the_dataset_content(prepare_store):
    spans = [[1, 3], {"start": 0, "end": 1}, [[4, 5], [0, 2]], ["b", "de."], "cd"]
    rows = [{"t": f"abcde.{index}" if index != 3 else "abcde.", "s": span} for index, span in enumerate(spans)]
    content = prepare_store(rows, {"strip_period": True}, text="t").list_datasets()[0].content
    store = prepare_store(rows, {"positions": "span:s", "strip_period": True}, text="t")
    assert get_span_tokens(store) == [["bc"], ["a"], ["ab", "e"], ["b", "de"], ["cd"]]
    assert store.list_datasets()[0].content == content


def test_a_span_of_a_conversation_or_a_completion_selects_its_tokens(prepare_store, make_model):
    messages = [{"role": "user", "content": ' say "user"\n'}, {"role": "assistant", "content": "A", "thinking": "R\nS"}]
    rows = [{"m": [*messages[:1], messages[1] | {"content": f"A{i}"}], "s": s} for i, s in enumerate(['"user', "R\nS"])]
    store = prepare_store(rows, {"positions": "span:s"}, make_model(), text="m")
    assert get_span_tokens(store) == [['"user'], ["R\nS"]]
    rows = [{"q": "is it 4", "c": "it is 4.", "s": "is 4"}]
    store = prepare_store(rows, {"positions": "span:s"}, prompt="q", completions="c", name="completions")
    assert get_span_tokens(store) == [["is 4"]]


@pytest.mark.parametrize(
    ("text", "span", "message"),
    [
        ("abc", "x", "the span 'x' does not occur in 'abc'"),
        ("abc", "0-2", "does not occur"),
        ("aaa", "aa", "occurs more than once"),
        ("東京", [1, 3], r"the span \[1, 3\] is empty or outside the text, which has 2 characters"),
        ("abc", [-1, 2], "outside the text"),
        ("abc", [2, 2], "is empty"),
        ("abc", {"start": "a", "end": 1}, "must be a substring or a character range"),
        ("abc", None, "the span column 's' is empty"),
        ([QUESTION], [0, 1], "must be a substring of one message"),
        ([QUESTION], "role", "does not occur"),
        ([QUESTION, {"role": "assistant", "content": "Q"}], "Q", "occurs more than once"),
        ([{"role": "user", "content": " Q"}], " ", "covers no token"),
    ],
)
def test_an_invalid_span_is_rejected_with_its_line(prepare_store, text, span, message):
    rows = [{"t": [QUESTION] if isinstance(text, list) else "Q", "s": "Q"}, {"t": text, "s": span}]
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        prepare_store(rows, {"positions": "span:s"}, text="t")


@pytest.mark.parametrize(
    ("positions", "message"),
    [("assistant", "has raw texts"), ("completion", "has raw texts"), ("span:nothing", "no column 'nothing'")],
)
def test_positions_that_a_dataset_does_not_have_are_rejected(prepare_store, positions, message):
    with pytest.raises(InputError, match=message):
        prepare_store([{"t": "a"}], {"positions": positions}, text="t")


def test_a_json_list_that_occurs_in_a_message_is_a_literal_span(prepare_store):
    rows = [{"m": [{"role": "user", "content": 'say ["yes"] or no'}], "s": '["yes"]'}]
    rows += [{"m": [{"role": "user", "content": "say yes or no"}], "s": '["yes"]'}]
    assert get_span_tokens(prepare_store(rows, {"positions": "span:s"}, text="m")) == [['["yes"]'], ["yes"]]
