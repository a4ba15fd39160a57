"""A script that compares LaTeX expressions with Math-Verify. `symbolic.py` runs it as a subprocess.

Each input line is the JSON array [gold, claim, cpu_seconds]. Each output line is `true` or `false`.
"""

import json
import logging
import signal
import sys
from functools import lru_cache
from typing import Any

from latex2sympy2_extended.latex2sympy2 import NormalizationConfig, latex2sympy, normalize_latex
from math_verify.grader import should_treat_as_complex, verify

# `units=False`, because removing units would also remove variables, such as the m of "2 m".
_NORMALIZATION = NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")


@lru_cache(maxsize=1024)
def parse_latex(latex: str, is_real: bool) -> Any:
    """Parse with the LaTeX grammar only. `math_verify.parse` may use sympy's `parse_expr`, which calls eval."""
    try:
        return latex2sympy(normalize_latex(latex, _NORMALIZATION), is_real=is_real, normalization_config=None)
    except Exception:  # The parser raises a bare Exception for invalid syntax.
        return None


def compare_latex(gold: str, claim: str) -> bool:
    is_real = not should_treat_as_complex(f"{gold} {claim}")
    expected, actual = parse_latex(gold, is_real), parse_latex(claim, is_real)
    if expected is None or actual is None:
        return False
    return verify(expected, actual, float_rounding=9, allow_set_relation_comp=True, timeout_seconds=None)


def main() -> None:
    logging.disable(logging.WARNING)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles SIGINT. This process exits at end of input.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    output, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        gold, claim, cpu_seconds = json.loads(line)
        # SIGPROF terminates the process even inside C code, and CPU time does not depend on the machine's load.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        is_equivalent = bool(compare_latex(gold, claim))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(is_equivalent), file=output, flush=True)


if __name__ == "__main__":
    main()
