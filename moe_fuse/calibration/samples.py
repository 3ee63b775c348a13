"""The feeds that calibration runs the model on: from a text, from the model's own writing, or from an .npz file."""

from pathlib import Path

import numpy as np

from moe_fuse.arrays import Array
from moe_fuse.checking.sessions import Feed, OnnxRuntime
from moe_fuse.checking.signature import checked_feed, required_inputs
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import ModelFile
from moe_fuse.generating import interface
from moe_fuse.generating.caches import open_cache
from moe_fuse.generating.sampling import Sampling
from moe_fuse.generating.settings import Settings
from moe_fuse.generating.text import Text
from moe_fuse.report import Progress, silent

SELF = "self"
WINDOW = 256  # tokens of one sequence
WINDOWS = 64
_WRITERS = 64  # sequences that are written at once: they share each reading of the weights, but not their caches


def is_feed(data: str | Path) -> bool:
    return Path(data).suffix.lower() == ".npz"


def read_samples(
    source: ModelFile, data: str | Path, progress: Progress = silent, folder: Path | None = None
) -> list[Feed]:
    """A `Path` is always a file, even if it is called `self`. `folder` is the export, if the model lies apart."""
    folder = folder or source.path.parent
    if is_feed(data):
        return [read_feed(source, Path(data))]
    batch = require_language_model(source, folder) or _WRITERS
    inputs = {slot.name: slot for slot in required_inputs(source.proto.graph)}
    settings = Settings(folder)
    length = min(WINDOW, settings.context or WINDOW)
    if data == SELF:
        windows = _own_writing(source, settings, length, batch, progress)
    else:
        windows = read_windows(Text(folder), Path(data), length)
    common = {interface.MASK: np.ones((1, length)), interface.POSITIONS: np.arange(length)[None]}
    for name, slot in inputs.items():
        if name.startswith(interface.PAST):
            sizes = enumerate(slot.shape or ())
            common[name] = np.zeros([size if isinstance(size, int) else 0 if axis else 1 for axis, size in sizes])
    feeds = (common | {interface.IDS: window[None]} for window in windows)
    return [{name: feed[name].astype(slot.dtype) for name, slot in inputs.items()} for feed in feeds]


def require_language_model(source: ModelFile, folder: Path) -> int:
    """Returns its batch, or 0 if that is free."""
    ids = [value.type.tensor_type.shape.dim for value in source.proto.graph.input if value.name == interface.IDS]
    if not (folder / interface.MANIFEST).is_file() or not ids or len(ids[0]) != 2 or ids[0][1].dim_value:
        raise MoeFuseError("calibrating on text needs a folder that export wrote without --context; give an .npz file")
    return int(ids[0][0].dim_value)


def read_feed(source: ModelFile, path: Path) -> Feed:
    feed = checked_feed(source.proto.graph, path)
    if not any(array.size > 1 for array in feed.values()):
        raise MoeFuseError(f"{path} holds no tokens; save inputs like those that the model will see")
    for name, array in feed.items():
        # A mask may hold minus infinity.
        if array.dtype.kind not in "biuOSU" and (np.isnan(array) | np.isinf(array) & ("mask" not in name)).any():
            raise MoeFuseError(f"{path} holds values of {name!r} that are not finite; save clean inputs")
    return feed


def read_windows(text: Text, path: Path, context: int | None) -> Array:
    """Of a long text, they are spread over the whole."""
    length = min(WINDOW, context or WINDOW)
    try:
        ids = np.array(text.encode(path.read_text("utf-8-sig")), np.int64)
    except UnicodeError as error:
        raise MoeFuseError(f"{path} is not UTF-8 text; save it so, or give an .npz file of inputs") from error
    except OSError as error:
        raise MoeFuseError(f"cannot read {path}: {error.strerror}; check the path, or give `{SELF}`") from error
    if len(ids) < length:
        raise MoeFuseError(f"{path} has {len(ids)} tokens; calibration needs {length}, and uses {length * WINDOWS:,}")
    windows = ids[: len(ids) // length * length].reshape(-1, length)
    return windows[np.linspace(0, len(windows), min(len(windows), WINDOWS), endpoint=False, dtype=np.int64)]


def _own_writing(source: ModelFile, settings: Settings, length: int, batch: int, progress: Progress) -> Array:
    """Each sequence starts from a random token, and goes on by the model's own chances, past any stop."""
    cache = open_cache(OnnxRuntime(source, kernels=True, tuned=True).session, batch)
    rng, sampling = np.random.default_rng(0), Sampling(temperature=1)
    windows = rng.integers(settings.vocabulary, size=(-(-WINDOWS // batch), batch, length))
    for number, ids in enumerate(windows):
        for past in range(length - 1):
            progress("Writing text to calibrate on", number * length + past, len(windows) * length)
            logits = cache.extend(ids[:, past : past + 1], past, all_logits=False)[:, -1]
            ids[:, past + 1] = [sampling.pick(row, [], rng) for row in logits]
    return windows.reshape(-1, length)
