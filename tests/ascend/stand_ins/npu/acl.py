"""Stands in for pyACL. It checks the documented order of calls and every buffer's size, and computes on the emulator.

An .om is what the stand-in `atc` makes: a copy of the ONNX file, with ATC's flags beside it. A misuse raises, so that
it cannot pass for a fault of the device. The environment plants faults:

NPU_BREAKS=TYPE    that kernel's first output is wrong; a standard operator loses its attributes
NPU_STOPS_AT=TYPE  a model with that operator fails to execute, and the device stays unusable until it is reset
NPU_COUNT=N        there are N devices
"""

import ctypes
import itertools
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from onnx import helper

from moe_fuse.ascend.emulation.simulation import Simulation
from moe_fuse.ascend.lowering import from_atc
from moe_fuse.ascend.lowering.draft import Constant
from moe_fuse.ascend.toolchain.shapes import choose_shapes
from moe_fuse.files import open_model
from moe_fuse.graph import facts, walk

GEAR = "ascend_mbatch_shape_data"
KINDS = {"float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "int64": 9, "float64": 11, "bool": 12}
KINDS["bfloat16"] = 27
NO_DEVICE, BAD_SHAPE, AICORE_FAULT = 107001, 100000, 507015

state = SimpleNamespace(started=False, ended=False, devices=set(), broken=set(), context=None)
traffic = {1: 0, 2: 0}  # bytes to the device and to the host
loaded_on = []  # the device of each model that was loaded
live = {}  # by handle: its kind, its device, and the thing
handles = itertools.count(1 << 20, 1 << 20)


def device():
    assert state.started and not state.ended, "acl.init comes first, and acl.finalize last"
    assert state.context in live, "there is no current context"
    return live[state.context][1]


def create(kind, thing):
    live[handle := next(handles)] = (kind, device(), thing)
    return handle


def find(kind, handle):
    assert live.get(handle, [None])[0] == kind, f"{handle} is no live {kind}"
    assert kind not in ("memory", "model") or live[handle][1] == device(), f"this {kind} is on another device"
    return live[handle][2]


def destroyer(kind):
    def destroy(handle):
        find(kind, handle)
        del live[handle]
        return 0

    return destroy


def init():
    assert not state.started, "acl.init is called once in a process"
    assert "opp/vendors/moe_fuse" in os.environ["ASCEND_CUSTOM_OPP_PATH"] or not int(os.environ.get("NPU_COUNT", 1))
    state.started = True
    return 0


def finalize():
    assert not live and not state.devices, f"left behind: {[kind for kind, _, _ in live.values()]}, {state.devices}"
    state.ended = True
    return 0


class rt:
    free = destroyer("memory")

    def set_device(number):
        assert state.started and not state.ended
        if number >= int(os.environ.get("NPU_COUNT", 1)):
            return NO_DEVICE
        state.devices.add(number)
        return 0

    def reset_device(number):
        assert all(place != number for _, place, _ in live.values()), "the device is still in use"
        state.devices.remove(number)
        state.broken.discard(number)
        return 0

    def create_context(number):
        assert number in state.devices
        state.context = next(handles)
        live[state.context] = ("context", number, None)
        return state.context, 0

    def set_context(context):
        find("context", context)
        state.context = context
        return 0

    def destroy_context(context):
        assert [place for _, place, _ in live.values()].count(live[context][1]) == 1, "the context is still in use"
        del live[context]
        return 0

    def malloc(size, policy):
        assert type(size) is int and size > 0 and policy == 0
        memory = np.empty(size, np.uint8)
        memory[: 1 << 16] = 0xFF
        return create("memory", memory), 0

    def memcpy(target, capacity, source, size, kind):
        memory = find("memory", target if kind == 1 else source)
        assert 0 < size <= capacity and (capacity if kind == 1 else size) <= memory.size
        ctypes.memmove(*{1: (memory.ctypes.data, source), 2: (target, memory.ctypes.data)}[kind], size)
        traffic[kind] += size
        return 0


def create_data_buffer(address, size):
    assert size <= find("memory", address).size
    return create("buffer", (address, size))


def create_tensor_desc(kind, dims, layout):
    assert type(dims) is list and all(type(size) is int for size in dims)
    return create("tensor description", dims)


destroy_data_buffer, destroy_tensor_desc = destroyer("buffer"), destroyer("tensor description")
get_tensor_desc_num_dims = len


def get_tensor_desc_dim_v2(description, axis):
    return description[axis], 0


@dataclass
class Dataset:
    buffers: list = field(default_factory=list)
    shapes: dict = field(default_factory=dict)

    def memory(self, index, dtype, shape):
        address, size = find("buffer", self.buffers[index])
        needed = math.prod(shape) * dtype.itemsize
        assert needed <= size, f"buffer {index} has {size} bytes, and needs {needed}"
        return find("memory", address)[:needed].view(dtype).reshape(shape)


class Model:
    def __init__(self, path):
        flags = dict(flag.partition("=")[::2] for flag in Path(f"{path}.flags").read_text().split("\0"))
        source = open_model(path)
        proto = from_atc(source.proto)
        self.kinds = {node.op_type for node in walk.nodes(proto.graph)}
        self.shapes = choose_shapes(proto.graph.input, flags["--input_shape"], flags.get("--dynamic_dims"))
        self.inputs, self.outputs = (
            {value.name: helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type) for value in values}
            for values in (proto.graph.input, proto.graph.output)
        )
        self.input_names = [*self.inputs, *[GEAR] * bool(self.shapes.listed)]
        types = {value.name: value.type for value in proto.graph.output}
        declared = [facts.shape_of(types, name) for name in self.outputs]
        weights = {tensor.name: Constant.of(source.array(tensor)) for tensor in proto.graph.initializer}
        self.simulation = Faulty(proto, weights, flags["--soc_version"])
        gears = [self.shapes.fixed(entry) for entry in range(len(self.shapes.listed) or 1)]
        self.gears = [] if self.shapes.kind == "ranged" else [[gear[name] for name in self.inputs] for gear in gears]
        is_known = self.shapes.kind == "static" and all(shape is not None and None not in shape for shape in declared)
        self.results = [declared] if is_known else [self.shapes_after(gear) for gear in self.gears]
        self.current = None

    def shapes_after(self, gear):
        feeds = {name: np.zeros(shape, dtype) for (name, dtype), shape in zip(self.inputs.items(), gear, strict=True)}
        return [result.shape for result in self.simulation.run(feeds, list(self.outputs))]

    def size(self, tensors, shapes, index):
        itemsize = list(tensors.values())[index].itemsize
        return max((math.prod(entry[index]) * itemsize for entry in shapes), default=0)


class Faulty(Simulation):
    def __init__(self, model, *arguments):
        for node in model.graph.node:
            if node.op_type == os.environ.get("NPU_BREAKS") and not node.domain:
                node.ClearField("attribute")
        for function in model.functions:
            if function.name in os.environ.get("NPU_BREAKS", "").split():  # CANN's own operators run by their bodies
                function.node[-1].op_type = "Neg"
        super().__init__(model, *arguments)

    def _run_ours(self, node, values):
        first, *rest = super()._run_ours(node, values)
        return [np.roll(first, 1) if node.op_type == os.environ.get("NPU_BREAKS") else first, *rest]


def described(function):
    return lambda description, *index: function(find("description", description)[0], *index)


class mdl:
    unload, destroy_desc, destroy_dataset = destroyer("model"), destroyer("description"), destroyer("dataset")
    get_num_inputs = described(lambda model: len(model.input_names))
    get_num_outputs = described(lambda model: len(model.outputs))
    get_input_name_by_index = described(lambda model, index: model.input_names[index])
    get_input_index_by_name = described(lambda model, name: (model.input_names.index(name), 0))
    get_input_data_type = described(lambda model, index: KINDS[list(model.inputs.values())[index].name])
    get_output_data_type = described(lambda model, index: KINDS[list(model.outputs.values())[index].name])
    get_output_size_by_index = described(lambda model, index: model.size(model.outputs, model.results, index))
    get_cur_output_dims = described(lambda model, index: ({"dims": list(model.results[model.current][index])}, 0))

    @described
    def get_input_size_by_index(model, index):
        return 8 if model.input_names[index] == GEAR else model.size(model.inputs, model.gears, index)

    @described
    def get_input_dims(model, index):
        assert model.shapes.kind == "static"
        return {"dims": model.gears[0][index]}, 0

    @described
    def get_output_dims(model, index):
        assert model.shapes.kind == "static"
        return {"dims": list(model.results[0][index])}, 0

    def load_from_file(path):
        loaded_on.append(device())
        return create("model", Model(path)), 0

    def create_desc():
        return create("description", [])

    def get_desc(description, model):
        find("description", description).append(find("model", model))
        return 0

    def create_dataset():
        return create("dataset", Dataset())

    def add_dataset_buffer(dataset, buffer):
        find("dataset", dataset).buffers.append(buffer)
        return dataset, 0

    def set_dataset_tensor_desc(dataset, description, index):
        find("dataset", dataset).shapes[index] = find("tensor description", description)
        return dataset, 0

    def get_dataset_tensor_desc(dataset, index):
        return find("dataset", dataset).shapes[index]

    def set_input_dynamic_dims(handle, dataset, index, chosen):
        model, flat = find("model", handle), chosen["dims"]
        assert model.input_names[index] == GEAR and len(find("dataset", dataset).buffers) > index
        assert chosen["dimCount"] == len(flat) <= 128
        gears = [list(itertools.chain(*gear)) for gear in model.gears]
        if flat not in gears:
            return BAD_SHAPE
        find("dataset", dataset).gear = model.current = gears.index(flat)
        return 0

    def execute(handle, inputs, outputs):
        model, inputs, outputs = find("model", handle), find("dataset", inputs), find("dataset", outputs)
        assert (len(inputs.buffers), len(outputs.buffers)) == (len(model.input_names), len(model.outputs))
        assert bool(inputs.shapes) == (model.shapes.kind == "ranged"), "tensor descriptions are for ranged shapes"
        for tensors, dataset, shapes in ((model.inputs, inputs, model.gears), (model.outputs, outputs, model.results)):
            for index in range(len(tensors)):
                dataset.memory(index, np.dtype(np.uint8), [model.size(tensors, shapes, index)])
        addresses = [{find("buffer", buffer)[0] for buffer in dataset.buffers} for dataset in (inputs, outputs)]
        assert addresses[0].isdisjoint(addresses[1]), "a buffer is both an input and an output"
        if os.environ.get("NPU_STOPS_AT") in model.kinds or device() in state.broken:
            state.broken.add(device())
            return AICORE_FAULT
        shapes = inputs.shapes or model.gears[inputs.gear if model.shapes.listed else 0]
        feeds = {name: inputs.memory(i, dtype, shapes[i]) for i, (name, dtype) in enumerate(model.inputs.items())}
        if not model.shapes.accepts({name: values.shape for name, values in feeds.items()}):
            return BAD_SHAPE
        for index, result in enumerate(model.simulation.run(feeds, list(model.outputs))):
            expected = model.results[model.current or 0][index] if model.results else result.shape
            outputs.memory(index, result.dtype, expected)[...] = np.resize(result, expected)
            outputs.shapes[index] = result.shape
        return 0
