"""Times `layertap run error-awareness` against a plain transformers and scikit-learn script, start-up included.

    python benchmarks/error_awareness.py [--model NAME] [--batch-size N]

The baseline script gets length-sorted batches and logits at the last position only. It does less than the study:
the token probe's 3 x 3 arms with intervals and 20 splits, but no controls, no residuals and nothing stored.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import hf_hub_download

INSTRUCTION = "Finish the statement by writing only a period."
NAMES = ("arithmetic", "capitals", "hard_capitals")


def run_baseline(name: str, batch_size: int) -> dict[str, float]:
    import numpy as np
    import torch
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import roc_auc_score
    from sklearn.model_selection import train_test_split
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from threadpoolctl import threadpool_limits
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from layertap.pipelines.datasets.statements import build_statements

    sets = {dataset: build_statements(dataset) for dataset in NAMES}
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype="auto")
    statements = [statement for rows in sets.values() for statement in rows["statement"]]
    ids = tokenizer([f"{INSTRUCTION} {statement}" for statement in statements])["input_ids"]
    order = np.argsort([len(token_ids) for token_ids in ids], kind="stable")
    features = np.zeros((len(ids), model.config.vocab_size), np.float32)
    for start in range(0, len(ids), batch_size):
        rows = order[start : start + batch_size]
        batch = tokenizer.pad({"input_ids": [ids[i] for i in rows]}, return_tensors="pt")
        positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
        with torch.inference_mode():
            logits = model(**batch, position_ids=positions, logits_to_keep=1, use_cache=False).logits[:, -1]
        top = logits.float().softmax(-1).topk(50)
        features[rows[:, None], top.indices.numpy()] = top.values.numpy()

    threadpool_limits(1)
    parts = np.split(features[:, features.any(axis=0)], np.cumsum([len(rows) for rows in sets.values()])[:-1])
    data = {dataset: (x, sets[dataset]["label"].to_numpy()) for dataset, x in zip(NAMES, parts, strict=True)}
    aucs_by_arm, rng = {}, np.random.default_rng(42)
    for train, (x, y) in data.items():
        for seed in range(42, 62):
            x_train, x_test, y_train, y_test = train_test_split(x, y, test_size=0.2, stratify=y, random_state=seed)
            true, false = x_train[y_train == 1], x_train[y_train == 0]
            cohens_d = (true.mean(0) - false.mean(0)) / np.sqrt(
                (true.var(0, ddof=1) + false.var(0, ddof=1)) / 2 + 1e-30
            )
            selected = np.argsort(-np.abs(cohens_d))[:50]
            probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(
                x_train[:, selected], y_train
            )
            for test, (x_other, labels) in (data | {train: (x_test, y_test)}).items():
                scores, arm = probe.predict_proba(x_other[:, selected])[:, 1], f"{train}->{test}"
                aucs_by_arm.setdefault(arm, []).append(roc_auc_score(labels, scores))
                if seed == 42:
                    draws = rng.integers(len(labels), size=(2000, len(labels)))
                    np.percentile([roc_auc_score(labels[rows], scores[rows]) for rows in draws], [2.5, 97.5])
    return {arm: float(np.mean(aucs)) for arm, aucs in aucs_by_arm.items()}


def time_command(model: str, *arguments: str) -> tuple[float, list | dict]:
    # Otherwise the side that runs first would read the weights from disk, and the other from memory.
    model_directory = Path(model) if Path(model).is_dir() else Path(hf_hub_download(model, "config.json")).parent
    for weights in model_directory.glob("*.safetensors"):
        with open(weights, "rb") as file:
            while file.read(2**24):
                pass
    start = time.perf_counter()
    output = subprocess.run([sys.executable, *arguments, "--model", model], check=True, stdout=subprocess.PIPE).stdout
    return time.perf_counter() - start, json.loads(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--batch-size", type=int, default=32, help="of the baseline script")
    parser.add_argument("--baseline", action="store_true", help="run the baseline script alone")
    arguments = parser.parse_args()
    if arguments.baseline:
        print(json.dumps(run_baseline(arguments.model, arguments.batch_size)))
        return
    with tempfile.TemporaryDirectory() as store:
        layertap_seconds, rows = time_command(
            arguments.model, "-m", "layertap.cli", "run", "error-awareness", "--store", store, "--json"
        )
    baseline_seconds, aucs_by_arm = time_command(
        arguments.model, __file__, "--baseline", "--batch-size", str(arguments.batch_size)
    )
    speedup = baseline_seconds / layertap_seconds
    print(f"layertap {layertap_seconds:.1f} s, baseline script {baseline_seconds:.1f} s: {speedup:.2f}x")
    # The baseline script does not split by country, so only the arms from arithmetic are the same estimate.
    means = {row["arm"]: row["value"] for row in rows if row["metric"] == "split-mean"}
    for arm in (f"arithmetic->{name}" for name in NAMES):
        print(f"{arm}: mean AUC {means[arm]:.3f}, baseline script {aucs_by_arm[arm]:.3f}")
    # Across formats, rounding decides which tokens are selected, and that moves the AUC far more.
    if abs(means["arithmetic->arithmetic"] - aucs_by_arm["arithmetic->arithmetic"]) > 0.01:
        sys.exit("the in-format AUCs disagree")


if __name__ == "__main__":
    main()
