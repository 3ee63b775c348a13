"""The emulator's checks fire: on small faulty kernels, and on the real ones with one line taken out."""

import re
import shutil

import numpy as np
import pytest

from moe_fuse.arrays import FLOAT32
from moe_fuse.ascend.emulation import emulator
from moe_fuse.ascend.operators import MoeFuseActivation, MoeFuseCombine, MoeFuseDispatch, MoeFuseRouter
from tests.ascend_kernels import builds


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


# The file, the line to remove after some text, a node that reaches it before any other removal, and the fault.
REMOVALS = [
    (
        ("moe_fuse_rows.h", "Exp(x, x, extent.Lanes());", "PipeBarrier<PIPE_V>();"),
        (MoeFuseRouter(8, 2), [zeros(3, 8)]),
        "pipe V does not wait for pipe V .* at WholeReduceSum",
    ),
    (
        ("moe_fuse_router.h", "OneRow(tiling_.experts));", "Await<HardEvent::MTE2_V>();"),
        (MoeFuseRouter(8, 2), [zeros(3, 8), zeros(8)]),
        "pipe V does not wait for pipe MTE2",
    ),
    (
        ("moe_fuse_router.cpp", "that this core wrote.", "AscendC::PipeBarrier<PIPE_ALL>();"),
        (MoeFuseRouter(8, 2, "sigmoid"), [zeros(3, 8)]),
        "missing synchronisation",
    ),
    (
        ("moe_fuse_planner.h", "inverse_, OneRow(size));", "Await<HardEvent::V_S>();"),
        (MoeFuseDispatch(8), [zeros(3, 2, dtype=np.int32)]),
        "pipe S does not wait for pipe V",
    ),
    (
        ("moe_fuse_planner.h", "offsets_, OneRow(bounds_));", "SyncAll();"),
        (MoeFuseDispatch(8), [zeros(300, 2, dtype=np.int32)]),
        "does not wait|uninitialised global memory",
    ),
    (
        ("moe_fuse_combine.h", "extent.columns);\n      }", "PipeBarrier<PIPE_V>();"),
        (MoeFuseCombine(), [zeros(2, 8), zeros(1, 2, dtype=np.int32)]),
        "pipe V does not wait for pipe V .* at Axpy",
    ),
    (
        ("moe_fuse_activation.h", "writer_.Write(tile, gate);", "queue_.FreeTensor(gate);"),
        (MoeFuseActivation(FLOAT32, "relu", 0, 1, 1, 1, 1, 1), [zeros(2, 8)]),
        "unbalanced queue",
    ),
]


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    """The folder of one build with all the removals."""
    project = shutil.copytree(builds.SOURCES, tmp_path_factory.mktemp("damaged") / "sources")
    for (name, before, line), *_ in REMOVALS:
        source = project / "op_kernel" / name
        text, count = re.subn(rf"({re.escape(before)})\s*{re.escape(line)}", r"\1", source.read_text())
        assert count == 1, (name, line)
        source.write_text(text)
    builds.build(project, project.parent, "moe_fuse_emulator", "-O0")
    return project.parent


def test_removed_synchronisation_is_caught(damaged, subtests):
    for (name, _, line), node, fault in REMOVALS:
        with subtests.test(f"{line} in {name}"):
            emulator.run(*node)
            with pytest.raises(emulator.EmulatorError, match=fault):
                emulator.run(*node, library=damaged / "libmoe_fuse_emulator.so")


def test_each_rule_is_enforced(damaged, subtests):
    program, folder = damaged / "faulty_kernels", builds.SOURCES / "emulator"
    source = builds.ROOT / "tests" / "ascend_kernels" / "faulty_kernels.cpp"
    flags = ("-std=c++17", "-Wall", "-Wextra", "-Werror", "-I", folder, "-I", folder / "include")
    builds.run("c++", *flags, source, damaged / "libascend_chip.a", "-o", program)
    lines = builds.run(program).splitlines()
    assert len(lines) == len(re.findall(r'\b(?:Probe|Report)\("', source.read_text()))
    for name, expected, reported in (line.split("|") for line in lines):
        with subtests.test(name):
            assert expected in reported if expected else not reported
