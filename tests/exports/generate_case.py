"""Exports one PyTorch module and compares the file with it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort
import torch
from torch import nn

HIDDEN, WIDTH, VOCABULARY = 32, 24, 64
TRACED_SHAPE, FEED_SHAPE = (3, 40), (2, 19)
BROKEN_ABOVE = 0.02  # well above float16 rounding


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[], nn.Module]
    family: str
    form: str
    experts: int
    top_k: int
    expect: str = "fuse"
    note: str = ""
    library: str = "plain PyTorch"
    exporter: str = "ts"  # `ts` (TorchScript), `dynamo`, or `hf` (transformers' OnnxExporter)
    opset: int = 18
    dtype: str = "float32"
    optimise: bool = True
    static: bool = False
    functions: bool = False
    whole_model: bool = False
    blocks: int = 1

    def write(self, folder):
        """Writes the model and its feed, and returns its row of the manifest."""
        torch.manual_seed(0)
        module = _Boundary(_randomised(self.build()).to(getattr(torch, self.dtype)), self.dtype).eval()
        path = folder / f"{self.name}.onnx"
        with torch.no_grad():
            traced = self._input(FEED_SHAPE if self.static else TRACED_SHAPE)
            getattr(self, f"_export_{self.exporter}")(module, traced, path)
            strip(path)
            feeds = {"feed": self._input(FEED_SHAPE)}
            if not self.static:
                feeds |= {"1x5": self._input((1, 5)), "1x1": self._input((1, 1))}
            check = {label: error(path, {"x": x.numpy()}, module(x).numpy()) for label, x in feeds.items()}
        np.savez(folder / f"{self.name}.inputs.npz", x=feeds["feed"].numpy())
        # onnxruntime's CPU cannot run bfloat16, so those files go unchecked.
        broken = self.dtype != "bfloat16" and (check["feed"] is None or check["feed"] > BROKEN_ABOVE)
        return {
            "name": self.name,
            "family": self.family,
            "producer": f"{self.library}, torch {torch.__version__}; {self.exporter} exporter",
            "opset": self.opset,
            "dtype": self.dtype,
            "form": self.form,
            "expect": "broken-export" if broken else self.expect,
            "moe_blocks": self.blocks,
            "experts": self.experts,
            "top_k": self.top_k,
            "note": self.note,
            "check": check,
        }

    def _input(self, shape):
        if self.whole_model:
            return torch.randint(VOCABULARY, shape)
        return torch.randn(*shape, HIDDEN).to(torch.float16 if self.dtype == "float16" else torch.float32)

    def _export_ts(self, module, x, path):
        torch.onnx.export(
            module,
            (x,),
            path,
            dynamo=False,
            input_names=["x"],
            output_names=["y"],
            opset_version=self.opset,
            do_constant_folding=self.optimise,
            dynamic_axes=None if self.static else {name: {0: "batch", 1: "tokens"} for name in "xy"},
            export_modules_as_functions={type(module.inner), nn.Linear} if self.functions else False,
        )

    def _export_dynamo(self, module, x, path):
        program = torch.onnx.export(
            module,
            (x,),
            input_names=["x"],
            output_names=["y"],
            opset_version=self.opset,
            optimize=self.optimise,
            dynamic_shapes=self._dynamic_shapes(),
        )
        program.save(path, external_data=False)

    def _export_hf(self, module, x, path):
        import onnx_ir
        from transformers.exporters import OnnxConfig, OnnxExporter

        config = OnnxConfig(dynamic_shapes=self._dynamic_shapes(), opset_version=self.opset, optimize=self.optimise)
        onnx_ir.save(OnnxExporter().export(module, {"x": x}, config).program, path)

    def _dynamic_shapes(self):
        return None if self.static else {"x": {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}}


class _Boundary(nn.Module):
    """One input and one output, neither of them bfloat16, which an .npz file cannot hold."""

    def __init__(self, inner, dtype):
        super().__init__()
        self.inner = inner
        self.widen = dtype == "bfloat16"

    def forward(self, x):
        y = self.inner(x.bfloat16() if self.widen and x.is_floating_point() else x)
        y = y if isinstance(y, torch.Tensor) else y[0]
        return y.float() if self.widen else y


def _randomised(module):
    """Libraries start biases at zero and some weights uninitialised, which would hide faults."""
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        if tensor.is_floating_point() and "inv_freq" not in name:
            tensor.data.normal_(1.0 if "norm" in name or "scale" in name else 0.0, 0.2)
    return module


def strip(path):
    """Removes doc strings and metadata, which hold the paths of the exporting machine."""
    model = onnx.load(path)
    pending = [model]
    while pending:
        for field, value in (message := pending.pop()).ListFields():
            if field.name in ("doc_string", "metadata_props"):
                message.ClearField(field.name)
            elif field.message_type is not None:
                pending.extend(value if field.is_repeated else [value])
    onnx.save(model, path)


def run(path, feed):
    """The model's first output, or None where onnxruntime cannot compute it."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        return ort.InferenceSession(path, options).run(None, feed)[0].astype(np.float64)
    except Exception:  # onnxruntime's errors share no base class
        return None


def error(path, feed, expected):
    """max|onnx - expected| / max|expected|, or None where the model fails."""
    actual = run(path, feed)
    if actual is None or actual.shape != expected.shape:
        return None
    return float(f"{np.abs(actual - expected).max() / np.abs(expected).max():.2g}")
