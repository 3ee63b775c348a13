"""The block on each engine, as a function from tokens to tokens."""

import ctypes
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.block_models import Block
from moe_fuse import runtime
from moe_fuse.arrays import Array

Run = Callable[[Array], Array]

_GGML_TYPES = {"f32": 0, "q4_0": 2, "q8_0": 8, "bf16": 30}
_NO_LOG = ctypes.CFUNCTYPE(None)(lambda: None)


def on_onnxruntime(path: Path, threads: int) -> Run:
    options = runtime.session_options(kernels=False)
    # Otherwise a session's idle threads spin on into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    run = runtime.session(path, threads=threads, options=options).run
    return lambda x: run(None, {"x": x})[0]


def on_pytorch(block: Block, dtype_name: str, threads: int) -> Run:
    import torch

    torch.set_num_threads(threads)
    dtype, router = getattr(torch, dtype_name), torch.from_numpy(block.router)
    gate_up = torch.from_numpy(np.concatenate([block.gate, block.up], 1)).to(dtype)
    down = torch.from_numpy(block.down).to(dtype)

    def run(tokens: Array) -> Array:
        x = torch.from_numpy(tokens)
        logits, ids = (x @ router).topk(block.shape.k)
        mix, y, x = logits.softmax(-1), torch.zeros_like(x), x.to(dtype)
        for expert in np.unique(ids.numpy()).tolist():
            token, choice = torch.where(ids == expert)
            gate, up = (x[token] @ gate_up[expert].T).chunk(2, -1)
            y.index_add_(0, token, (torch.nn.functional.silu(gate) * up) @ down[expert].T * mix[token, choice, None])
        return y.numpy()

    return run


class _ContextOptions(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_size_t), ("memory", ctypes.c_void_p), ("no_data", ctypes.c_bool))


class Ggml:
    """The graph that llama.cpp builds for this block, on the user's own build of ggml."""

    def __init__(self, folder: Path, block: Block, type_name: str, threads: int) -> None:
        ctypes.CDLL(str(folder / "libggml-base.so"))  # so that the next library finds it
        self._library, self._shape = ctypes.CDLL(str(folder / "libggml-cpu.so")), block.shape
        call = self._call
        self._library.ggml_log_set(_NO_LOG, None)
        self._backend, self._plain = call("backend_cpu_init"), call("backend_cpu_buffer_type")
        call("backend_cpu_set_n_threads", self._backend, threads)
        self._allocator, self._tokens = call("gallocr_new", self._plain), 0
        self._buffers: list[int] = []
        self._router = self._weight(block.router.T.copy(), "f32")
        self._gate, self._up, self._down = (self._weight(w, type_name) for w in (block.gate, block.up, block.down))

    def __del__(self) -> None:
        for buffer in self._buffers:
            self._call("backend_buffer_free", buffer)

    def __call__(self, x: Array) -> Array:
        if len(x) != self._tokens:
            self._build(len(x))
        y = np.empty_like(x)
        self._call("backend_tensor_set", self._x, x.ctypes.data, 0, x.nbytes)
        self._call("backend_graph_compute", self._backend, self._graph)
        self._call("backend_tensor_get", self._y, y.ctypes.data, 0, y.nbytes)
        return y

    def _call(self, name: str, *arguments: int | bytes | _ContextOptions) -> int:
        """Integers and pointers alike travel in 64-bit registers."""
        function = getattr(self._library, f"ggml_{name}")
        function.restype = ctypes.c_uint64
        return int(function(*(ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments)))

    def _context(self) -> int:
        return self._call("init", _ContextOptions(8 << 20, None, True))

    def _weight(self, values: Array, type_name: str) -> int:
        call, context, kind = self._call, self._context(), _GGML_TYPES[type_name]
        tensor = call(f"new_tensor_{values.ndim}d", context, kind, *values.shape[::-1])
        buffer_type = self._repacking() if type_name == "q4_0" else self._plain
        self._buffers.append(call("backend_alloc_ctx_tensors_from_buft", context, buffer_type))
        packed, rows = np.empty(call("nbytes", tensor), np.uint8), math.prod(values.shape[:-1])
        call("quantize_chunk", kind, values.ctypes.data, packed.ctypes.data, 0, rows, values.shape[-1], 0)
        call("backend_tensor_set", tensor, packed.ctypes.data, 0, packed.nbytes)
        return tensor

    def _repacking(self) -> int:
        """The buffer type that interleaves 4-bit weights, as llama.cpp has it do."""
        device = self._call("backend_get_device", self._backend)
        registry = self._call("backend_dev_backend_reg", device)
        address = self._call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
        return int(ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_uint64), ctypes.c_uint64)(address)(device)[0])

    def _build(self, tokens: int) -> None:
        context, (experts, k, hidden, _) = self._context(), self._shape

        def op(name: str, *arguments: int) -> int:
            return self._call(name, context, *arguments)

        self._tokens, self._x = tokens, op("new_tensor_2d", 0, hidden, tokens)
        self._call("set_input", self._x)
        logits = op("mul_mat", self._router, self._x)
        ids = op("argsort_top_k", logits, k)
        top = op("reshape_2d", op("get_rows", op("reshape_3d", logits, 1, experts, tokens), ids), k, tokens)
        x = op("reshape_3d", self._x, hidden, 1, tokens)
        rows = op("swiglu_split", op("mul_mat_id", self._gate, x, ids), op("mul_mat_id", self._up, x, ids))
        rows = op("mul", op("mul_mat_id", self._down, rows, ids), op("reshape_3d", op("soft_max", top), 1, k, tokens))
        self._y, *others = (op("view_2d", rows, hidden, tokens, 4 * hidden * k, 4 * hidden * j) for j in range(k))
        for other in others:
            self._y = op("add", self._y, other)
        self._call("set_output", self._y)
        self._graph = op("new_graph")
        self._call("build_forward_expand", self._graph, self._y)
        self._call("gallocr_alloc_graph", self._allocator, self._graph)
