"""Times patching against a naive reference on a store's pairs, and compares what the two decode.

    python benchmarks/patching.py runs/concept-probing --model MODEL --dataset ball --pairs 2 --naive-every 10

The reference registers one hook for each patch and calls transformers' `generate`, with its key-value cache, on the
whole sequence. It is slow, so it may run on every nth trial alone, and its time is then scaled to all. layertap runs
them all, and its time includes reading the store. Loading the model is in neither.
"""

import argparse
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from layertap.pipelines.analyses.answer_pairs.selection import find_pairs, require_pairs
from layertap.pipelines.analyses.patching.analysis import select_cases
from layertap.pipelines.analyses.patching.runs import Patcher
from layertap.pipelines.config.patching import PatchingConfig
from layertap.pipelines.datasets.models import resolve_stored_model
from layertap.pipelines.engine import load_model
from layertap.pipelines.engine.patches import Trial
from layertap.pipelines.engine.patching import decode_patched
from layertap.pipelines.engine.transformers_backend import TransformersBackend
from layertap.store import Store


@torch.inference_mode()
def decode_with_generate(module: PreTrainedModel, template: Trial) -> Trial:
    run, blocks, trial = template.run, TransformersBackend(module).blocks, Trial(template.run, template.patch)

    def apply_patch(x: torch.Tensor) -> torch.Tensor:
        if trial.patch and len(vectors := trial.patch.get_vectors(trial.tokens)) > len(trial.tokens):
            x[0, -1] = torch.tensor(vectors[-1]).to(x)
        return x

    def is_finished(tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        trial.tokens = tokens[0, len(run.tokens) :].tolist()
        return torch.tensor([run.finished(trial.tokens)], device=module.device)

    if trial.patch and trial.patch.layer:
        hook = blocks[trial.patch.layer - 1].register_forward_hook(lambda _, __, out: apply_patch(out))
    else:
        hook = blocks[0].register_forward_pre_hook(lambda _, args: (apply_patch(args[0]), *args[1:]))
    with hook:
        output = module.generate(
            torch.tensor([run.tokens], device=module.device),
            max_new_tokens=run.max_tokens,
            stopping_criteria=[is_finished],
            output_logits=True,
            return_dict_in_generate=True,
        )
    trial.logits = output.logits[0][0, list(run.logit_token_ids)].tolist()
    return trial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--model")
    parser.add_argument("--dataset")
    parser.add_argument("--pairs", type=int, default=2)
    parser.add_argument("--naive-every", type=int, default=1)
    arguments = parser.parse_args()
    store, config = Store.open(arguments.store), PatchingConfig(pairs=arguments.pairs)
    dataset, *others = store.list_datasets(arguments.model, arguments.dataset)
    if others:
        parser.error("the store has several datasets; choose one with --model and --dataset")
    resolved = resolve_stored_model(store, dataset)
    pairs, exclusions = find_pairs(store, dataset, resolved, "final", config)
    require_pairs(pairs, exclusions)
    cases = select_cases(pairs, 0.01, config)
    source, options = resolved.files.source, {"revision": resolved.files.revision, "dtype": resolved.record.dtype}

    model = load_model(source, **options)
    patcher = Patcher(store, dataset, config)
    start = time.perf_counter()
    runs = [run for case in cases for run in patcher.build_runs(case)]
    trials = [trial for run_trials in decode_patched(model, runs) for trial in run_trials]
    seconds, device = time.perf_counter() - start, model.device
    del model

    module = AutoModelForCausalLM.from_pretrained(source, **options).to(device)
    module.generation_config = GenerationConfig(do_sample=False)
    decode_with_generate(module, trials[0])  # The first pass pages the weights in.
    compared, start = trials[:: arguments.naive_every], time.perf_counter()
    expected = [decode_with_generate(module, trial) for trial in compared]
    reference_seconds = (time.perf_counter() - start) * len(trials) / len(compared)

    equal_count = sum(a.tokens == b.tokens for a, b in zip(compared, expected, strict=True))
    error = np.abs(np.array([t.logits for t in compared]) - np.array([t.logits for t in expected])).max()
    print(f"{dataset.name} on {dataset.model}, {resolved.record.dtype}, {device}, {torch.get_num_threads()} threads")
    print(f"{len(cases)} pairs, {len(trials)} trials, {np.mean([len(r.tokens) for r in runs]):.0f} tokens a prefix")
    print(f"layertap {seconds:.1f} s, reference {reference_seconds:.1f} s (extrapolated from {len(compared)} trials)")
    print(f"{equal_count} of {len(compared)} decode the same tokens; the watched logits differ by {error:.2g} at most")


if __name__ == "__main__":
    main()
