"""Stop strings against a search of the entire decoded text."""

import random

import polars as pl
import pytest
import transformers
from tokenizers import ByteLevelBPETokenizer

from layertap import pipelines
from layertap.pipelines.datasets.stop_strings import StopStrings
from layertap.pipelines.datasets.tokenizer import Tokenizer

WORDS = ["Question", ":", " ", "\n", "\n\n", "Q", "問", "題", " the", "end.", "é"]


@pytest.fixture(scope="module")
def tokenizer():
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(["Question: the end.\n\n"] * 3, special_tokens=["</s>"], show_progress=False)
    hf_tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, eos_token="</s>")
    return Tokenizer(hf_tokenizer, "2027-01-01")


@pytest.mark.parametrize("strings", [["\n\n"], ["Question:", "Q:"], ["問題"], ["est"], [" "], ["d.\nQ"]], ids=str)
def test_a_sample_ends_with_the_token_that_completes_a_stop_string(tokenizer, strings):
    stop_strings, generator, stopped_count = StopStrings(tokenizer, strings), random.Random(0), 0
    for _ in range(100):
        text = "".join(generator.choices(WORDS, k=60))
        token_ids = tokenizer.encode_continuation(text)[0]
        prefixes = [token_ids[: n + 1] for n in range(len(token_ids))]
        expected = next((ids for ids in prefixes if any(s in tokenizer.decode(ids) for s in strings)), None)
        assert next(filter(stop_strings.should_stop, prefixes), None) == expected
        if expected:
            decoded, ends, _ = stop_strings.decode(expected, truncated=False)
            assert decoded == text[: min(text.find(s) for s in strings if s in text)]
            assert (len(ends), ends[-1]) == (len(expected), len(decoded))
            stopped_count += 1
    assert stopped_count


def test_a_stop_token_and_the_token_limit_still_end_a_sample(tokenizer):
    token_ids, stop_strings = tokenizer.encode_continuation("the end.")[0], StopStrings(tokenizer, ["Q:"])
    assert stop_strings.decode([*token_ids, *tokenizer.stop_tokens], truncated=False)[0] == "the end."
    assert stop_strings.decode(token_ids, truncated=True)[0] == "the end."


def test_stop_and_prefill_enter_the_sample_keys_only_when_set(prepare_store):
    def get_draw_key(settings):
        store = prepare_store([{"q": "Q", "g": 1}], settings, prompt="q", gold="g")
        return store.read_inputs(store.list_datasets()[0])["draw_key"].item()

    default = get_draw_key({})
    assert len({default, get_draw_key({"stop": "a"}), get_draw_key({"stop": "b"}), get_draw_key({"prefill": "a"})}) == 4
    assert get_draw_key({"stop": [], "prefill": "", "chat_template_kwargs": {}}) == default


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sample_stops_at_a_stop_string_and_rejects_changed_settings(tiny_model, questions_file, tmp_path):
    options = {
        "prompt": "question",
        "gold": "answer",
        "model": tiny_model,
        "store": tmp_path,
        "k": 2,
        "capture": "all",
        "max_new_tokens": 6,
    }
    store = pipelines.sample(questions_file, stop="o so", prefill="Well,", **options).store
    pieces, stopped_count = store.read_vocabulary(tiny_model)["token"], 0
    for sample in store.samples().collect().iter_rows(named=True):
        tokens = pieces.gather(sample["token_ids"]).to_list()
        prompt, generated = "".join(tokens[: sample["prompt_length"]]), tokens[sample["prompt_length"] :]
        assert prompt.endswith("<turn>assistant\nWell,")
        assert "o so" not in "".join(generated[:-1])
        text, stop_string, _ = "".join(generated).removesuffix("</s>").partition("o so")
        assert (sample["text"], sample["truncated"]) == (text, not stop_string and generated[-1] != "</s>")
        stopped_count += bool(stop_string)
    assert stopped_count > 10
    # A stop string may cut a token, so the slices of a text concatenate to it even where the tokens do not.
    tokens = store.tokens(with_sequence_columns=True).drop_nulls("offset_start")
    source = pl.when("is_prompt").then("prompt").otherwise("text")
    slices = source.str.slice(pl.col("offset_start"), pl.col("offset_end") - pl.col("offset_start"))
    texts = tokens.group_by("sequence_id", "is_prompt").agg(joined=slices.str.join(), source=source.first()).collect()
    assert texts["joined"].to_list() == texts["source"].to_list() and texts["is_prompt"].n_unique() == 2
    with pytest.raises(pipelines.InputError, match=r"with stop \['o so'\], not None"):
        pipelines.sample(questions_file, prefill="Well,", **options)
