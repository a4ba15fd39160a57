"""Replays a decoding step as a CUDA graph, since launching its kernels takes longer than running them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .memory import get_side_stream, upload


def pad_rows(inputs: np.ndarray) -> np.ndarray:
    """Append rows of zeros until the row count is 32 or a multiple of 64, to limit the number of CUDA graphs."""
    return np.pad(inputs, ((0, -len(inputs) % (32 if len(inputs) <= 64 else 64)), (0, 0)))


class CudaGraphRunner:
    """Replays a function of int64 [rows, columns], which must treat rows independently and accept rows of zeros."""

    def __init__(self, function: Callable[[Tensor], Tensor], device: torch.device) -> None:
        self._function, self._device = function, device
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        # Release cached memory now, because torch cannot do so during graph capture.
        torch.cuda.empty_cache()

    def __call__(self, inputs: np.ndarray) -> Tensor:
        """Return the function's output, which the next call overwrites."""
        if len(inputs) not in self._graphs:
            self._graphs[len(inputs)] = self._record_graph(inputs.shape)
        graph, static_inputs, static_outputs = self._graphs[len(inputs)]
        static_inputs.copy_(upload(inputs, self._device))
        graph.replay()
        return static_outputs

    def _record_graph(self, shape: tuple[int, ...]) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        inputs, graph = torch.zeros(shape, dtype=torch.long, device=self._device), torch.cuda.CUDAGraph()
        stream, main_stream = get_side_stream(self._device, "graphs"), torch.cuda.current_stream(self._device)
        stream.wait_stream(main_stream)
        with torch.cuda.stream(stream):
            self._function(inputs)  # Warm-up, so that no kernel is compiled or tuned during the capture.
            # With "thread_local", other threads may free pinned memory during the capture without invalidating it.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                outputs = self._function(inputs)
            finally:
                graph.capture_end()
        main_stream.wait_stream(stream)
        return graph, inputs, outputs
