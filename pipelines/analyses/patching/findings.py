"""Describes a patching result in sentences. An answer "flips" if a patch changes it to that of the pair's other run."""

import polars as pl

from ..answer_pairs.section_parts import OCCURRENCE_NAMES, format_metric, get_last_row

_CONTROL_NAMES = {"own": "self-patch", "other-prompt": "other prompt", "random": "random vector"}


def describe_result(rows: pl.DataFrame) -> list[str]:
    """Describe the `rows` of one result in sentences, starting with the verdict."""
    sentences = _describe_flips(rows)
    if (reverse := get_last_row(rows, "reverse", "onset-layer"))["value"] is not None:
        layer = format_metric(reverse, ".0f")
        sentences.append(f"In reverse, half or more of the correct answers flip from layer {layer}.")
    sentences += _describe_controls(rows)
    if (greedy_accuracy := get_last_row(rows, "unpatched", "right-rate"))["value"]:
        sentences.append(
            f"Unpatched, greedy decoding is correct in {format_metric(greedy_accuracy)} of {greedy_accuracy['n']:,} "
            "incorrect runs. Sampling caused those errors, and they do not count as flips."
        )
    if (same_prefix := get_last_row(rows, "unpatched", "same-prefix-pairs"))["value"]:
        sentences.append(
            f"In {same_prefix['value']:,.0f} of {same_prefix['n']:,} pairs, both runs have the same tokens up to the "
            "answer. Their activations are equal, so patching cannot flip them."
        )
    if rows.drop_nulls("layer")["trivial"].any():
        sentences.append("A flip at the last layer is trivial: that residual alone determines the next token.")
    return sentences


def _describe_flips(rows: pl.DataFrame) -> list[str]:
    onset, flip_rate = (get_last_row(rows, "correct", metric) for metric in ("onset-layer", "flip-rate"))
    if flip_rate["value"] is None:
        verdict = f"the flip rate is unknown: {flip_rate['flag']}"
    elif onset["value"] is None:
        verdict = "there is no layer from which half of the wrong answers stay flipped"
    elif onset["trivial"]:
        verdict = "half of the wrong answers flip only at the last layer"
    else:
        verdict = f"half or more of the wrong answers flip from layer {format_metric(onset, '.0f')}"
    sentences = [f"At {OCCURRENCE_NAMES[rows['site'][0]]}, {verdict}."]
    if len(rates := rows.filter(arm="correct", metric="flip-rate", trivial=False).drop_nulls("value")):
        peak = rates.sort("value", descending=True, maintain_order=True).row(0, named=True)
        scope = "Below the last layer the" if rows["trivial"].any() else "The"
        rate = format_metric(peak)
        sentences.append(f"{scope} highest rate is {rate} of {peak['n']:,} pairs, at layer {peak['layer']}.")
    return sentences


def _describe_controls(rows: pl.DataFrame) -> list[str]:
    sentences, peaks = [], []
    for arm, name in _CONTROL_NAMES.items():
        if len(rates := rows.filter(arm=arm, metric="flip-rate").drop_nulls("value")):
            peaks.append(f"{name} {format_metric(rates.top_k(1, by='value').row(0, named=True))}")
    if peaks:
        sentences.append(f"The controls' highest flip rates at any layer: {', '.join(peaks)}.")
    if "other-prompt" not in rows["arm"]:
        sentences.append("No other prompt has a different answer, so the other-prompt control is missing.")
    onset = get_last_row(rows, "correct", "onset-layer")
    if onset["value"] is not None and not onset["trivial"]:
        # This donor has another gold answer, so an effective patch raises `changed-rate`, not `flip-rate`.
        changed = get_last_row(rows.filter(layer=int(onset["value"])), "other-prompt", "changed-rate")
        if changed["value"] is not None:
            layer, rate = changed["layer"], format_metric(changed)
            sentences.append(f"At layer {layer}, the other-prompt control changes the answer in {rate} of pairs.")
        sentences.append("A flip shows that the patched site encodes the answer, not that the error arose there.")
    return sentences
