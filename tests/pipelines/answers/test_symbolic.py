"""The subprocess that runs Math-Verify."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from layertap.pipelines.answers import grade_answer
from layertap.pipelines.answers.symbolic import is_equivalent


def test_a_comparison_times_out_in_any_thread_and_the_next_one_works():
    with ThreadPoolExecutor(2) as threads:
        assert threads.submit(is_equivalent, "x + 1", r"\binom{9^{9^{9}}}{9^{9}} + x", 0.3).result() is False
        claims = [f"{n} + x" for n in range(6)]
        assert list(threads.map(is_equivalent, ["x + 1"] * 6, claims)) == [n == 1 for n in range(6)]


def test_python_code_in_a_claim_is_not_run(tmp_path):
    path = tmp_path / "created"
    code = f"open({str(path)!r}, 'w')"
    for completion in (rf"\boxed{{{code}}}", rf"\boxed{{\text{{{code}}}}}", f"The answer is ${code}$."):
        assert grade_answer(completion, "x + 1") == "incorrect"
    assert not path.exists()


def test_only_a_symbolic_comparison_starts_the_subprocess():
    code = (
        "import sys; from layertap.pipelines import grade_answer; from layertap.pipelines.answers import symbolic\n"
        "print([grade_answer(f'The answer is {g}.', g) for g in ('1/2', 'B', 'Paris', '(1, 2)')].count('correct'))\n"
        "print(len(symbolic._workers), 'sympy' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["4", "0", "False"]
