"""A model with a planted error, and a store of its pairs with the lens and patching run as a study."""

import json
import string

import pytest
import yaml

from layertap import pipelines

FAULTY_BLOCK, BLOCK_COUNT = 3, 5
ANSWERS = {"25": "27", "36": "38"}


@pytest.fixture(scope="session")
def faulty_model(tmp_path_factory):
    """Writes 25 and 36. After a `!` anywhere earlier, the third block's attention changes them to 27 and 38."""
    return save_faulty_model(tmp_path_factory.mktemp("faulty-model"), ANSWERS, string.digits)


@pytest.fixture(scope="session")
def faulty_choice_model(tmp_path_factory):
    """Writes `:A` and `=B`, and after a `!`, `:C` and `=D`."""
    return save_faulty_model(tmp_path_factory.mktemp("faulty-choice-model"), {":A": ":C", "=B": "=D"}, "ABCD:,")


def save_faulty_model(directory, answers, symbols):
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models

    tokens = ["<s>", "</s>", *symbols, *string.ascii_lowercase, *" .=!\n"]
    ids, error_dimension, width = {token: i for i, token in enumerate(tokens)}, len(tokens), 48
    backend = Tokenizer(models.BPE(ids, []))
    backend.decoder = decoders.Fuse()
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokens), hidden_size=width, intermediate_size=32, num_hidden_layers=BLOCK_COUNT,
        num_attention_heads=2, initializer_range=0.01, bos_token_id=0, eos_token_id=1,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    model.model.embed_tokens.weight += torch.eye(len(tokens), width)
    attention, head = model.model.layers[FAULTY_BLOCK - 1].self_attn, model.lm_head.weight
    attention.v_proj.weight[0, ids["!"]], attention.o_proj.weight[error_dimension, 0] = 2, 2
    for correct, incorrect in answers.items():
        head[ids[correct[1]], ids[correct[0]]], head[ids[incorrect[1]], ids[correct[0]]] = 2, 1.5
        head[ids[incorrect[1]], error_dimension] = 1
        head[ids["."], [ids[correct[1]], ids[incorrect[1]]]] = 8
    head[ids[" "], ids["."]] = 8
    model.save_pretrained(directory)
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="session")
def faulty_study(faulty_model, tmp_path_factory):
    """The outcome of a study of 12 usable pairs and one whose wrong number is a word."""
    directory, rows = tmp_path_factory.mktemp("faulty"), []
    for i, letter in enumerate("abcdefghijkl"):
        correct, incorrect = list(ANSWERS.items())[i % 2]
        # The sides' numbers are at different positions.
        texts = [f"{' ' * (i % 3)}x={correct}. x={correct}.", f"!so x={incorrect}. x={incorrect}."]
        rows.append({"prompt": f"q{letter}\n", "gold": correct, "output": texts})
    rows.append({"prompt": "z\n", "gold": "25", "output": ["x=25.", "x=seven."]})
    (directory / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    study = {
        "models": [faulty_model],
        "datasets": [{"file": "sums.jsonl", "prompt": "prompt", "gold": "gold", "completions": "output"}],
        "sites": ["residual", "attention_output"],
        "analyses": [{"kind": "lens"}, {"kind": "patch"}],
    }
    (directory / "study.yaml").write_text(yaml.safe_dump(study))
    return pipelines.run(directory / "study.yaml", store=directory / "store")
