"""Writes the output folder: the model and its weights, the operators' sources, and the scripts for the NPU host."""

import json
import re
import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from moe_fuse.ascend import operators
from moe_fuse.ascend.choices import Kernels
from moe_fuse.ascend.lowering.draft import Constant
from moe_fuse.files import tensors
from moe_fuse.report import Progress

MODEL = "model.atc.onnx"
WEIGHTS = "model.atc.weights"
OPERATORS = "ops"
SCRIPT = "convert.sh"
SELFTEST = "selftest.py"
GENERATOR = "generate.py"
RUNNER = "npu.py"
SUMMARY = "conversion.json"
OFFLINE_MODELS = ("model.om", "model_linux_aarch64.om", "model_linux_x86_64.om")
HOST = Path(__file__).parent / "host"
_SOURCES = Path(__file__).parents[2] / "ascend_sources"
_PARTS = {"own": ("op_host", "op_kernel", "framework/onnx_plugin"), "cann": ("framework",)}


def write_model(
    folder: Path,
    model: onnx.ModelProto,
    constants: dict[str, Constant],
    progress: Progress,
    rename: Callable[[Path], str] = str,
) -> Path:
    """Gives each large tensor a file of its own: some releases of ATC's parser multiply an offset by 4096.

    `rename` gives the finished folder of weights its last name.
    """
    (folder / WEIGHTS).mkdir(parents=True)
    large = [tensor for tensor in model.graph.initializer if tensors.is_external(tensor)]
    for number, tensor in enumerate(large):
        with (folder / WEIGHTS / f"{number}.bin").open("wb") as file:
            file.writelines(piece.view(np.uint8).data for piece in constants[tensor.name].pieces())
        progress("Writing weights", number + 1, len(large))
    weights = Path(rename(folder / WEIGHTS)).name
    for number, tensor in enumerate(large):
        tensor.external_data.add(key="location", value=f"{weights}/{number}.bin")
        tensor.external_data.add(key="length", value=str(tensors.byte_size(tensor)))
    (folder / MODEL).write_bytes(model.SerializeToString())
    return folder / MODEL


def write_generator(folder: Path) -> None:
    """One file that runs alone: the runner's definitions take the place of their import."""
    runner, script = ((HOST / name).read_text(encoding="utf-8") for name in (RUNNER, GENERATOR))
    definitions = runner[runner.index("import contextlib") : runner.index("def load_arrays(")]
    (line,) = re.findall(r"^from moe_fuse\..*\n", script, re.MULTILINE)
    (folder / GENERATOR).write_text(script.replace(line, definitions), encoding="utf-8")
    (folder / GENERATOR).chmod(0o755)


def write_package(
    folder: Path, soc: str, atc_flags: Mapping[str, Sequence[str]], kernels: Kernels = "own", built_in: bool = False
) -> None:
    """`atc_flags` are by stage. `ops/` is laid over a project that msopgen makes, whose build files vary by release.

    `built_in` says that the model has nodes for CANN's own operators.
    """
    for name in _PARTS[kernels]:
        shutil.copytree(_SOURCES / name, folder / OPERATORS / name, copy_function=shutil.copyfile)
    if kernels == "own" and built_in:  # the project builds one folder of plugins
        for plugin in (_SOURCES / "framework/cann_plugin").iterdir():
            shutil.copyfile(plugin, folder / OPERATORS / "framework/onnx_plugin" / plugin.name)
    if kernels == "own":
        (folder / OPERATORS / "operators.json").write_text(json.dumps(operators.msopgen_description(), indent=2))
    for name in (RUNNER, SELFTEST):
        shutil.copyfile(HOST / name, folder / name)
    settings = {
        "SOC": shlex.quote(soc),
        "OPERATORS": shlex.join(operators.KERNELS if kernels == "own" else ()),
        "STAGES": shlex.join(atc_flags),
        "ATC_RUNS": "\n  ".join(
            " \\\n    ".join([f"run_atc {stage}", *map(shlex.quote, flags), '"$@"'])
            for stage, flags in atc_flags.items()
        ),
    }
    script = re.sub("@([A-Z_]+)@", lambda found: settings[found[1]], (HOST / SCRIPT).read_text())
    (folder / SCRIPT).write_text(script, encoding="utf-8")
    for name in (SCRIPT, SELFTEST):
        (folder / name).chmod(0o755)
