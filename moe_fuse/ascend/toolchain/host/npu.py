"""Runs the .om files of a folder that `moe-fuse ascend` wrote, through pyACL.

It needs only CANN's `acl` and numpy, on Python 3.8 or later:

    python3 npu.py MODEL.om INPUTS.npz OUTPUTS.npz

The archives hold arr_0, arr_1 and so on: the inputs in the order of conversion.json, the outputs in the model's.
numpy has no bfloat16, so such tensors are given and returned as float32.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

Array = Any

_GEAR_INPUT = "ascend_mbatch_shape_data"  # ATC adds it to a model with listed shapes
_TO_DEVICE, _TO_HOST = 1, 2
_HUGE_PAGES_FIRST = 0
_FORMAT_ND = 2
_SMALLEST_BUFFER = 32  # ACL allocates no empty one
_BFLOAT16 = 27
_TYPES = {0: "f4", 1: "f2", 2: "i1", 3: "i4", 4: "u1", 6: "i2", 7: "u2", 8: "u4", 9: "i8", 10: "u8", 11: "f8", 12: "?"}
_TYPES[_BFLOAT16] = "u2"
_OUTPUT_BYTES = 256 << 20  # for an output whose size ATC could not bound


class NpuError(Exception):
    """A call to ACL failed, or a model does not fit its inputs."""


class NoDeviceError(NpuError):
    """There is no pyACL, or the NPU cannot be opened."""


def _to_stored(values: Array, kind: int) -> Array:
    if kind != _BFLOAT16:
        return np.array(values, _TYPES[kind], order="C")
    bits = np.array(values, np.float32, order="C").view(np.uint32)
    return np.array((bits + np.uint32(0x7FFF) + (bits >> np.uint32(16) & np.uint32(1))) >> np.uint32(16), np.uint16)


def _from_stored(stored: Array, kind: int) -> Array:
    return (
        np.array(stored.astype(np.uint32) << np.uint32(16), np.uint32).view(np.float32) if kind == _BFLOAT16 else stored
    )


class Acl:
    """Calls pyACL by name, and turns its status codes into errors."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def get(self, name: str, *arguments: Any) -> Any:
        """For a call that returns no status."""
        function = self.module
        for part in name.split("."):
            function = getattr(function, part)
        return function(*arguments)

    def call(self, name: str, *arguments: Any) -> Any:
        result = self.get(name, *arguments)
        value, status = result if isinstance(result, tuple) else (None, result)
        if status:
            detail = getattr(self.module, "get_recent_err_msg", str)() or ""
            raise NpuError(" ".join(f"acl.{name} failed with code {status} {detail}".split()))
        return value


@contextlib.contextmanager
def started(folder: Path) -> Iterator[Acl]:
    """ACL starts once in a process, and finds our kernels through the environment, as ATC does."""
    vendors = [str(path) for path in folder.absolute().glob("opp/vendors/*") if path.is_dir()]
    earlier = [path for path in os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(":") if path not in ("", *vendors)]
    os.environ["ASCEND_CUSTOM_OPP_PATH"] = ":".join(vendors + earlier)
    try:
        acl = Acl(importlib.import_module("acl"))
        acl.call("init")
    except ImportError as error:
        raise NoDeviceError(f"{sys.executable} cannot import pyACL ({error}); source CANN's set_env.sh") from error
    except NpuError as error:
        raise NoDeviceError(f"{error}; check the driver with `npu-smi info`") from error
    try:
        yield acl
    finally:
        acl.get("finalize")


class Tensor(NamedTuple):
    """A tensor in a device's memory."""

    address: int
    capacity: int
    shape: tuple[int, ...]
    kind: int


class Device:
    """One NPU. Leaving the `with` block frees all that was loaded on it."""

    def __init__(self, acl: Acl, number: int) -> None:
        self.acl, self.cleanup = acl, contextlib.ExitStack()
        try:
            acl.call("rt.set_device", number)
        except NpuError as error:
            raise NoDeviceError(f"cannot open NPU {number}: {error}; check it with `npu-smi info`") from error
        self.cleanup.callback(acl.get, "rt.reset_device", number)
        self._context = acl.call("rt.create_context", number)
        self.cleanup.callback(acl.get, "rt.destroy_context", self._context)

    def __enter__(self) -> Device:
        return self

    def __exit__(self, *exception: object) -> None:
        with self.cleanup:
            self.acl.get("rt.set_context", self._context)

    def select(self) -> None:
        self.acl.call("rt.set_context", self._context)

    def allocate(self, size: int, owner: contextlib.ExitStack) -> int:
        address: int = self.acl.call("rt.malloc", max(size, _SMALLEST_BUFFER), _HUGE_PAGES_FIRST)
        owner.callback(self.acl.get, "rt.free", address)
        return address

    def upload(self, values: Array, kind: int, owner: contextlib.ExitStack, capacity: int = 0) -> Tensor:
        stored = _to_stored(values, kind)
        capacity = max(capacity, stored.nbytes)
        address = self.allocate(capacity, owner)
        if stored.nbytes:
            self.acl.call("rt.memcpy", address, capacity, stored.ctypes.data, stored.nbytes, _TO_DEVICE)
        return Tensor(address, capacity, stored.shape, kind)

    def download(self, tensor: Tensor) -> Array:
        stored = np.empty(tensor.shape, _TYPES[tensor.kind])
        if stored.nbytes > tensor.capacity:
            raise NpuError(f"an output of shape {tensor.shape} does not fit its buffer of {tensor.capacity} bytes")
        if stored.nbytes:
            self.acl.call("rt.memcpy", stored.ctypes.data, stored.nbytes, tensor.address, stored.nbytes, _TO_HOST)
        return _from_stored(stored, tensor.kind)


class Model:
    """A loaded .om. `ranged` says that it was compiled for ranges of shapes."""

    def __init__(self, device: Device, path: Path, ranged: bool = False) -> None:
        self.device, self._acl = device, device.acl
        acl = device.acl
        device.select()
        self._id = acl.call("mdl.load_from_file", str(path))
        device.cleanup.callback(acl.get, "mdl.unload", self._id)
        self._description = acl.get("mdl.create_desc")
        device.cleanup.callback(acl.get, "mdl.destroy_desc", self._description)
        acl.call("mdl.get_desc", self._description, self._id)
        self._inputs = [self._about("get_input_name_by_index", index) for index in range(self._about("get_num_inputs"))]
        self._output_sizes = [self._about("get_output_size_by_index", i) for i in range(self._about("get_num_outputs"))]
        self._kept: dict[int, tuple[int, list[Tensor]]] = {}  # by input: its output, and their two buffers
        self.seconds = 0.0  # of the last execution, without the copies
        self._listed = _GEAR_INPUT in self._inputs
        self._ranged = not self._listed and (ranged or not all(self._output_sizes))

    def _about(self, call: str, *index: int) -> Any:
        return self._acl.get(f"mdl.{call}", self._description, *index)

    def keep(self, name: str, output: int, size: int) -> None:
        """From now on a flat input stays on the device. It starts as zeros, and each run replaces it by that output."""
        index, device = self._inputs.index(name), self.device
        device.select()
        zeros, kind = np.zeros(size, np.float32), self._about("get_input_data_type", index)
        capacity = max(self._about("get_input_size_by_index", index), self._output_sizes[output])
        self._kept[index] = output, [device.upload(zeros, kind, device.cleanup, capacity) for _ in range(2)]

    def run(self, feeds: Mapping[str, Array], output_bytes: int = _OUTPUT_BYTES) -> list[Array]:
        """An output that stays on the device is None."""
        self.device.select()
        kept = {output: buffers[1] for output, buffers in self._kept.values()}
        with contextlib.ExitStack() as held:
            inputs = [self._place(index, feeds, held) for index in range(len(self._inputs))]
            outputs = [
                kept.get(i) or self._room(i, size or output_bytes, held) for i, size in enumerate(self._output_sizes)
            ]
            given, results = self._dataset(inputs, held), self._dataset(outputs, held)
            self._declare_shapes(given, inputs, held)
            start = time.perf_counter()
            self._acl.call("mdl.execute", self._id, given, results)
            self.seconds = time.perf_counter() - start
            for _, buffers in self._kept.values():
                buffers.reverse()
            return [
                None
                if index in kept
                else self.device.download(tensor._replace(shape=self._output_shape(results, index)))
                for index, tensor in enumerate(outputs)
            ]

    def _room(self, index: int, size: int, held: contextlib.ExitStack) -> Tensor:
        return Tensor(self.device.allocate(size, held), size, (), self._about("get_output_data_type", index))

    def _place(self, index: int, feeds: Mapping[str, Array], held: contextlib.ExitStack) -> Tensor:
        name, size = self._inputs[index], self._about("get_input_size_by_index", index)
        if index in self._kept:
            return self._kept[index][1][0]
        if name == _GEAR_INPUT:
            return Tensor(self.device.allocate(size, held), size, (), 0)
        if name not in feeds:
            raise NpuError(f"the .om has the input {name!r}, and was given {list(feeds)}")
        if not (self._listed or self._ranged):
            wanted = tuple(self._acl.call("mdl.get_input_dims", self._description, index)["dims"])
            if wanted != np.shape(feeds[name]) and np.shape(feeds[name]):
                raise NpuError(f"the .om takes {name!r} in the shape {wanted}, not {np.shape(feeds[name])}")
        return self.device.upload(feeds[name], self._about("get_input_data_type", index), held, size)

    def _dataset(self, tensors: Sequence[Tensor], held: contextlib.ExitStack) -> Any:
        buffers = [self._acl.get("create_data_buffer", tensor.address, tensor.capacity) for tensor in tensors]
        dataset = self._acl.get("mdl.create_dataset")
        held.callback(self._acl.get, "mdl.destroy_dataset", dataset)
        for buffer in buffers:
            held.callback(self._acl.get, "destroy_data_buffer", buffer)
            self._acl.call("mdl.add_dataset_buffer", dataset, buffer)
        return dataset

    def _declare_shapes(self, dataset: Any, inputs: Sequence[Tensor], held: contextlib.ExitStack) -> None:
        if self._listed:
            sizes = [size for tensor in inputs for size in tensor.shape]
            gear = self._acl.call("mdl.get_input_index_by_name", self._description, _GEAR_INPUT)
            chosen = {"name": "", "dimCount": len(sizes), "dims": sizes}
            self._acl.call("mdl.set_input_dynamic_dims", self._id, dataset, gear, chosen)
        elif self._ranged:
            for index, tensor in enumerate(inputs):
                description = self._acl.get("create_tensor_desc", tensor.kind, list(tensor.shape), _FORMAT_ND)
                held.callback(self._acl.get, "destroy_tensor_desc", description)
                self._acl.call("mdl.set_dataset_tensor_desc", dataset, description, index)

    def _output_shape(self, results: Any, index: int) -> tuple[int, ...]:
        if not self._ranged:
            call = "mdl.get_cur_output_dims" if self._listed else "mdl.get_output_dims"
            return tuple(self._acl.call(call, self._description, index)["dims"])
        description = self._acl.get("mdl.get_dataset_tensor_desc", results, index)
        axes = range(self._acl.get("get_tensor_desc_num_dims", description))
        return tuple(self._acl.call("get_tensor_desc_dim_v2", description, axis) for axis in axes)


def find_om(folder: Path, stem: str = "model") -> Path | None:
    """ATC adds the host's system and architecture to the name when shapes are ranged."""
    names = [f"{stem}.om", f"{stem}_linux_aarch64.om", f"{stem}_linux_x86_64.om"]
    return next((folder / name for name in names if (folder / name).is_file()), None)


def read_conversion(folder: Path) -> dict[str, Any]:
    conversion: dict[str, Any] = json.loads((folder / "conversion.json").read_bytes())
    conversion.setdefault("stages", [{"folder": ".", "shapes": conversion["shapes"], "outputs": []}])  # first release
    return conversion


def _is_ranged(shapes: Mapping[str, Any]) -> bool:
    return not shapes["listed"] and not all(size.isdigit() for sizes in shapes["inputs"].values() for size in sizes)


class Pipeline:
    """The model of a folder, each stage on a device of its own from `first_device` on. `held` frees them.

    `first_om` stands for the first stage's file, whatever its name.
    """

    def __init__(
        self, acl: Acl, folder: Path, held: contextlib.ExitStack, first_device: int = 0, first_om: Path | None = None
    ) -> None:
        self.conversion = read_conversion(folder)
        self._stages = []
        self._has_cache = False
        for number, stage in enumerate(self.conversion["stages"]):
            om = (None if number else first_om) or find_om(folder / stage["folder"])
            if om is None:
                raise NpuError(f"there is no .om in {folder / stage['folder']}; run convert.sh")
            device = held.enter_context(Device(acl, first_device + number))
            self._stages.append((Model(device, om, _is_ranged(stage["shapes"])), stage["outputs"]))

    def run(self, feeds: Mapping[str, Array], output_bytes: int = _OUTPUT_BYTES) -> list[Array]:
        values, results = dict(feeds), []
        for model, outputs in self._stages:
            results = model.run(values, output_bytes)
            values.update(zip(outputs, results))
        return [values[name] for name in self.conversion["outputs"]] if self._stages[1:] else results

    @property
    def seconds(self) -> float:
        return sum(model.seconds for model, _ in self._stages)

    def extend(self, ids: Sequence[int], past: int) -> Array:
        """For a language model: the logits after `ids`. `past` is 0 to start again, or the number of tokens so far."""
        decoding = self.conversion["decoding"]
        for name, result in () if self._has_cache else decoding["caches"].items():
            model, outputs = next(stage for stage in self._stages if result in stage[1])
            model.keep(name, outputs.index(result), int(self.conversion["shapes"]["inputs"][name][0]))
        self._has_cache = True
        for feeds in calls_for(decoding["steps"], ids, past):
            logits = self.run(feeds)[0]
        return logits[0, -1]


def calls_for(steps: Sequence[int], ids: Sequence[int], past: int) -> Iterator[dict[str, Array]]:
    """The inputs of each call that it takes to feed `ids`, with the largest of `steps` that fits."""
    start = 0
    while start < len(ids):
        end = start + max(step for step in steps if start + step <= len(ids))
        positions = np.arange(past + start, past + end, dtype=np.int64)
        yield {"input_ids": np.array([ids[start:end]], np.int64), "position_ids": positions[None]}
        start = end


def load_arrays(path: Path, prefix: str = "arr") -> list[Array]:
    with np.load(path) as archive:
        count = sum(name.startswith(f"{prefix}_") for name in archive.files)
        return [archive[f"{prefix}_{index}"] for index in range(count)]


def main(om: Path, inputs: Path, outputs: Path) -> None:
    is_stage = not (om.parent / "conversion.json").exists()
    folder = om.absolute().parents[is_stage]
    with started(folder) as acl, contextlib.ExitStack() as held:
        pipeline = Pipeline(acl, folder, held, first_om=None if is_stage else om)
        feeds = dict(zip(pipeline.conversion["shapes"]["inputs"], load_arrays(inputs)))
        np.savez(outputs, *pipeline.run(feeds))


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    try:
        main(*map(Path, sys.argv[1:]))
    except NpuError as failure:
        print(failure, file=sys.stderr)
        sys.exit(2 if isinstance(failure, NoDeviceError) else 1)
