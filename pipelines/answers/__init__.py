"""Extracts a completion's final answer and grades it against a gold answer."""

from .claims import Claim, final_answer, final_claim
from .grading import grade_answer

__all__ = ["Claim", "final_answer", "final_claim", "grade_answer"]
