"""Times a one-row `layertap capture` against a plain transformers script that loads the same model and runs that row.

Each run is a new process with a new store, and the two alternate. The model must be cached or reachable.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TEXT = "The city of Paris is in France."
PLAIN_SCRIPT = """
import sys
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

model_name, text = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(model_name)
model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32).to(device)
with torch.no_grad():
    model(**tokenizer(text, return_tensors="pt").to(device), output_hidden_states=True)
"""


def time_command(arguments: list[str]) -> float:
    start = time.perf_counter()
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    plain_times, capture_times = [], []
    with tempfile.TemporaryDirectory() as directory:
        (input_file := Path(directory, "row.csv")).write_text(f"text\n{TEXT}\n")
        capture = ["-m", "layertap.cli", "capture", str(input_file), "--text=text", f"--model={options.model}"]
        for index in range(options.repeats):
            plain_times.append(time_command(["-c", PLAIN_SCRIPT, options.model, TEXT]))
            capture_times.append(time_command([*capture, "--dtype=float32", f"--store={directory}/store-{index}"]))
            print(f"transformers {plain_times[-1]:.1f} s, layertap {capture_times[-1]:.1f} s", flush=True)
    plain_median, capture_median = statistics.median(plain_times), statistics.median(capture_times)
    print(f"medians: {plain_median:.1f} s and {capture_median:.1f} s, ratio {capture_median / plain_median:.2f}")


if __name__ == "__main__":
    main()
