"""Seeded input files of any size, and a model so small that a command's time is mostly layertap's overhead."""

import random
from pathlib import Path

import polars as pl
import torch
import transformers
import yaml
from tokenizers import ByteLevelBPETokenizer

from layertap.pipelines.datasets.problems import load_problem

_GOODS = ["bolts", "pears", "tiles", "lamps", "bricks", "candles", "plates", "ropes", "stamps", "kettles"]
_CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def generate_statements(count: int) -> pl.DataFrame:
    rng, rows = random.Random(0), []
    for index in range(count):
        a, b, goods = rng.randrange(11, 999), rng.randrange(11, 999), rng.choice(_GOODS)
        rows.append((f"{a} {goods} and {b} more make {a + b + 7 * (index % 2)} {goods}.", 1 - index % 2))
    return pl.DataFrame(rows, ["statement", "label"], orient="row")


def generate_answers(count: int) -> pl.DataFrame:
    """`count` questions, each with a correct and an incorrect answer."""
    rng, rows = random.Random(1), []
    for number in range(count):
        boxes, each, lost, goods = rng.randrange(12, 99), rng.randrange(12, 99), rng.randrange(3, 9), rng.choice(_GOODS)
        question = f"Van {number} brings {boxes} boxes of {each} {goods}, and {lost} {goods} break. How many are left?"
        for total in (boxes * each, (boxes + 11) * each):
            answer = (
                f"First we count all the {goods} that the van brings: {boxes} * {each} = {total}.\n"
                f"Then we take away those that break on the way: {total} - {lost} = {total - lost}.\n"
                f"So the final answer is {total - lost}."
            )
            rows.append((question, boxes * each - lost, answer))
    return pl.DataFrame(rows, ["question", "gold", "answer"], orient="row")


def write_inputs(directory: Path, prompt_count: int) -> None:
    """For each prompt there are eight statements, and a pair of answers."""
    generate_statements(8 * prompt_count).write_csv(directory / "statements.csv")
    generate_answers(prompt_count).write_ndjson(directory / "answered.jsonl")
    generate_answers(prompt_count).gather_every(2).drop("answer").write_ndjson(directory / "questions.jsonl")
    chats = [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}], "label": i % 2}
        for i, (question, _, answer) in enumerate(generate_answers(prompt_count).iter_rows())
    ]
    pl.DataFrame(chats).write_ndjson(directory / "chats.jsonl")
    problem = load_problem("ball").model_dump(mode="json", exclude_defaults=True)
    value_count = prompt_count // (len(problem["names"]) * len(problem["domains"]))
    values = [{"meters": 21 + step} for step in range(value_count)]
    (directory / "problem.yaml").write_text(yaml.safe_dump(problem | {"values": values}, sort_keys=False))
    study = {"datasets": [{"problem": "problem.yaml"}], "k": 1, "min_samples": 1, "max_new_tokens": 32}
    (directory / "study.yaml").write_text(yaml.safe_dump(study | {"capture": "all", "analyses": []}))


def write_model(directory: Path) -> None:
    texts = [*generate_statements(200)["statement"], *generate_answers(200).unpivot(["question", "answer"])["value"]]
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator([*texts, *load_problem("ball").build_grid()["prompt"]], 1024, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, eos_token="</s>")
    tokenizer.chat_template = _CHAT_TEMPLATE
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=2,
        eos_token_id=tokenizer.eos_token_id,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
