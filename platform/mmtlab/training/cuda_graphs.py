"""CUDA graphs. A step is thousands of tiny kernels, which take longer to launch than to run."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

_MAX_GRAPHS = 256
_MIN_FREE_MEMORY_RATIO = 3  # free memory, as a multiple of the working memory


class CudaGraphRunner:
    """Calls a function of tensors, capturing a graph the second time that input shapes occur.

    The function must launch the same kernels for any values, and return one small tensor. Any other
    tensor that it uses must keep its address. It runs eagerly if a graph would not fit in memory.
    """

    def __init__(self) -> None:
        self._stream = _get_side_stream(torch.cuda.current_device())
        self._pool = torch.cuda.graph_pool_handle()
        self._static_inputs: dict[tuple[int, int], Tensor] = {}  # graphs read fixed addresses
        self._graphs: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._warmed_up_shapes: set[tuple[torch.Size, ...]] = set()

    def __call__(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """`function` must be the same in each call. Storing it would create a reference cycle."""
        inputs = [self._copy_to_static_input(index, tensor) for index, tensor in enumerate(tensors)]
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes not in self._graphs:
            # Libraries initialise on the first use of a shape, which cannot be captured.
            if shapes not in self._warmed_up_shapes or not self._can_capture_graph():
                self._warmed_up_shapes.add(shapes)
                return self._run_on_side_stream(partial(function, *inputs)).clone()
            graph = torch.cuda.CUDAGraph()
            self._graphs[shapes] = (
                graph,
                self._run_on_side_stream(partial(function, *inputs), graph),
            )
        graph, output = self._graphs[shapes]
        graph.replay()
        return output.clone()

    def _can_capture_graph(self) -> bool:
        """Check free memory: graphs allocate from a private pool, besides the eager one."""
        working_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        free_bytes, _ = torch.cuda.mem_get_info()
        return (
            len(self._graphs) < _MAX_GRAPHS and free_bytes > _MIN_FREE_MEMORY_RATIO * working_bytes
        )

    def _copy_to_static_input(self, index: int, tensor: Tensor) -> Tensor:
        """Copy `tensor` to a buffer that similar sizes share, which bounds GPU memory."""
        capacity = 1 << tensor.numel().bit_length()
        if (index, capacity) not in self._static_inputs:
            self._static_inputs[index, capacity] = tensor.new_empty(capacity)
        return (
            self._static_inputs[index, capacity][: tensor.numel()].view(tensor.shape).copy_(tensor)
        )

    def _run_on_side_stream(
        self, function: Callable[[], Tensor], graph: torch.cuda.CUDAGraph | None = None
    ) -> Tensor:
        """The default stream cannot capture. `torch.cuda.graph` would also empty the cache."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if graph:
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                output = function()
            finally:
                if graph:
                    graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        return output


@cache
def _get_side_stream(device_index: int) -> torch.cuda.Stream:
    """Return one stream for all runs, because cuBLAS never frees the workspace of a stream."""
    return torch.cuda.Stream(device_index)
