"""What onnxruntime sees of the library: its declarations, its errors, and its use of memory and threads."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, RuntimeException

from moe_fuse import runtime
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import tensors
from moe_fuse.operators import reference
from moe_fuse.operators.definitions import GroupedMatmul, MoECombine, MoEDispatch, MoERouter
from moe_fuse.operators.storage import choose_storage
from tests.kernels import cases
from tests.kernels.cases import Case
from tests.kernels.drivers import NATIVE
from tests.kernels.sessions import model_of, open_case, run_case


def ints(*values):
    return np.array(values, np.int32)


def floats(*shape):
    return np.ones(shape, np.float32)


ROUTER = Case(MoERouter, {"experts": 4, "k": 2}, {"logits": floats(3, 4)}, [np.float32] + 4 * [np.int32])
DISPATCH = Case(MoEDispatch, {"experts": 2}, {"ids": ints([0], [1])}, 3 * [np.int32])
COMBINE = Case(MoECombine, {}, {"rows": floats(2, 5), "inverse": ints([1, 0])}, [np.float32])
MATMUL = Case(
    GroupedMatmul,
    {"in_features": 4, "out_features": 5},
    {"x": floats(3, 4), "weights": floats(2, 5, 4), "offsets": ints(0, 1, 3)},
    [np.float32],
)
PANELS = {"weight_layout": "panels"}


@pytest.mark.parametrize(
    ("case", "attributes", "inputs", "message"),
    [
        (ROUTER, {"k": 5}, {}, "MoERouter: k is 5, not 1 to 4"),
        (ROUTER, {"k": 2.0}, {}, "k has the wrong attribute type"),
        (ROUTER, {"groups": 3}, {}, "groups does not divide experts"),
        (ROUTER, {"scoring": "other"}, {}, "scoring has a value that this version does not know"),
        (ROUTER, {}, {"logits": floats(3, 5)}, r"logits has shape \[3,5\], not \[\?,4\]"),
        (ROUTER, {}, {"selection_bias": floats(3)}, "selection_bias has shape"),
        (DISPATCH, {}, {"ids": ints([0], [2])}, "MoEDispatch: ids holds 2, outside 0 to 1"),
        (DISPATCH, {}, {"ids": ints([-1])}, "ids holds -1"),
        (COMBINE, {}, {"inverse": ints([0, 2])}, "MoECombine: inverse holds 2"),
        (COMBINE, {}, {"rows": floats(3, 5)}, "rows has shape"),
        (COMBINE, {}, {"mix": floats(2, 1)}, "mix has shape"),
        (MATMUL, {}, {"offsets": ints(0, 4, 3)}, "GroupedMatmul: offsets do not rise"),
        (MATMUL, {}, {"offsets": ints(0, 1, 2)}, "offsets do not rise"),
        (MATMUL, {}, {"offsets": ints(0, 1, 2, 3)}, "weights has shape"),
        (MATMUL, {}, {"order": ints(0, 1, 3)}, "order holds 3"),
        (MATMUL, {}, {"mix": floats(3, 1)}, "mix needs order"),
        (MATMUL, {}, {"bias": floats(2, 4)}, "bias has shape"),
        (MATMUL, {}, {"weights": np.ones((2, 5, 4))}, "weights has the wrong element type"),
        (MATMUL, {"gated": 1}, {}, "weights has shape"),
        (MATMUL, {"in_features": 0}, {}, "in_features is 0"),
        (MATMUL, PANELS, {}, "weights has shape"),
        (MATMUL, PANELS | {"bits": 3}, {}, "bits is not 0, 4 or 8"),
        (MATMUL, PANELS | {"bits": 8}, {}, "block_size is 0"),
        (MATMUL, PANELS | {"bits": 8, "block_size": 4}, {"weights": np.ones((2, 2, 1, 16, 4), np.uint8)}, "scales is"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_node_is_an_onnxruntime_error(case, attributes, inputs, message):
    run_case(case)
    with pytest.raises((InvalidArgument, RuntimeException), match=message):
        run_case(replace(case, attributes=case.attributes | attributes, inputs=case.inputs | inputs))


def test_an_unknown_level_is_refused(monkeypatch):
    monkeypatch.setenv("MOE_FUSE_CPU", "mmx")
    with pytest.raises(MoeFuseError, match=r"choose from .*portable"):
        runtime.session_options()


def test_one_session_serves_concurrent_runs():
    rng = np.random.default_rng(0)
    case = cases.every_height_case(rng, ("int8", "int8", False))
    session = open_case(case, threads=3)
    variants = [replace(case, inputs=case.inputs | {"x": rng.permutation(case.inputs["x"])}) for _ in range(6)]
    alone = [run_case(variant, session) for variant in variants]
    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_array_equal(
            list(pool.map(lambda variant: run_case(variant, session), variants * 5)), alone * 5
        )


@pytest.mark.parametrize(("weights", "portable"), [("fp32", True), ("bf16", False), ("int4", False)])
def test_weights_beyond_4_gb_are_read_in_place(tmp_path, weights, portable):
    """All experts but the last are holes in a sparse file."""
    rng, op = np.random.default_rng(0), GroupedMatmul(1024, 512)
    matrix = rng.integers(-1, 1, (512, 1024)).astype(np.float32)  # exact in every storage
    storage = choose_storage(op, [matrix], weights, "fp32", portable)
    packed = {name: part for name, part in storage.pack(matrix)._asdict().items() if part is not None}
    experts, stacks = 2**32 // packed["weights"].nbytes + 2, []
    for name, part in packed.items():
        data_type = onnx.helper.np_dtype_to_tensor_dtype(part.dtype)
        stacks.append(onnx.TensorProto(name=name, data_type=data_type, dims=[experts, *part.shape]))
        tensors.set_extent(stacks[-1], tensors.Extent(name, 0, experts * part.nbytes))
        with (tmp_path / name).open("wb") as file:
            file.seek((experts - 1) * part.nbytes)
            file.write(part.tobytes())
    x = rng.integers(-9, 9, (20, 1024)).astype(np.float32)
    offsets = reference.dispatch(np.full((len(x), 1), experts - 1), experts).offsets
    case = Case(GroupedMatmul, storage.op.attributes(), {"x": x, "offsets": offsets}, [np.float32])
    onnx.save(model_of(case, stacks), tmp_path / "model.onnx")

    before = resident_bytes()
    session = runtime.session(tmp_path / "model.onnx")
    np.testing.assert_array_equal(run_case(case, session)[0], x @ matrix.T)
    assert resident_bytes() - before < 2**28


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.skipif("ONNXRUNTIME_ROOT" not in os.environ, reason="set ONNXRUNTIME_ROOT to onnxruntime's C++ package")
def test_declarations_match_the_real_header():
    header = next(Path(os.environ["ONNXRUNTIME_ROOT"], "include").rglob("onnxruntime_c_api.h"))
    includes = [f"-I{header.parent}", f"-I{NATIVE.parents[2] / 'kernels/cpu'}"]
    subprocess.run(["c++", "-std=c++20", "-fsyntax-only", *includes, NATIVE / "ort_api_check.cc"], check=True)
