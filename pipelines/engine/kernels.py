"""The Triton implementation of every operation that has one. Importing it requires Triton."""

from .attention_kernel import build_paged_attention, build_tree_attention, get_page_layouts, write_pages
from .draw_kernel import draw_tokens
from .elementwise_kernels import apply_gated_activation, apply_rotary

__all__ = [
    "apply_gated_activation",
    "apply_rotary",
    "build_paged_attention",
    "build_tree_attention",
    "draw_tokens",
    "get_page_layouts",
    "write_pages",
]
