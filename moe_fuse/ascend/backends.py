"""The Ascend back ends of `moe-fuse diff`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict

import numpy as np

from moe_fuse.arrays import Array
from moe_fuse.ascend.emulation.emulator import CoreCounts
from moe_fuse.ascend.emulation.simulation import Simulation
from moe_fuse.ascend.limits import check_chip
from moe_fuse.ascend.lowering import lower
from moe_fuse.ascend.toolchain.offline import OfflineModel, pin_shapes
from moe_fuse.checking.sessions import has_fused_nodes
from moe_fuse.choices import ChipType
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import ModelFile

__all__ = ["Emulated", "KernelCounts", "check_chip", "count_table", "om_runner", "pin_shapes", "sim_runner"]


class KernelCounts(TypedDict):
    kernel: str
    launches: int
    cores: list[dict[str, int]]  # each core's `CoreCounts`, summed over the launches


class Emulated:
    """A fused model, lowered as for ATC, with our nodes on the emulator."""

    def __init__(self, model: ModelFile, soc: str, dtype: ChipType | None) -> None:
        self.name = f"the Ascend emulator ({', '.join(filter(None, (soc, dtype)))}), not hardware"
        draft = lower(model, dtype, soc=soc)
        self._simulation = Simulation(draft.proto, draft.constants, soc)

    def run(self, feeds: Mapping[str, Array], names: Sequence[str]) -> list[Array]:
        return self._simulation.run(feeds, names)

    def counts(self) -> list[KernelCounts]:
        """Of the last run."""
        by_kernel = defaultdict(list)
        for launch in self._simulation.launches:
            by_kernel[launch.kernel].append(launch.cores)
        return [
            KernelCounts(
                kernel=kernel,
                launches=len(launches),
                cores=[CoreCounts(*core)._asdict() for core in np.sum(launches, axis=0).tolist()],
            )
            for kernel, launches in by_kernel.items()
        ]


def sim_runner(model: ModelFile, *, soc: str, dtype: ChipType | None = None) -> Emulated:
    check_chip(soc)
    if not has_fused_nodes(model.proto):
        raise MoeFuseError(f"{model.path} has no fused node to emulate; name the file that `moe-fuse MODEL` wrote")
    return Emulated(model, soc, dtype)


def om_runner(path: Path, original: ModelFile) -> OfflineModel:
    return OfflineModel(path, original.proto.graph)


def count_table(counts: Sequence[KernelCounts]) -> tuple[list[str], list[list[object]]]:
    """Headings and rows. A core's load is its multiply-adds on the cube, and its bytes on a vector core."""
    rows: list[list[object]] = []
    for entry in counts:
        traffic = np.array([core["bytes_read"] + core["bytes_written"] for core in entry["cores"]])
        products = np.array([core["multiply_adds"] for core in entry["cores"]])
        load = products if products.any() else traffic
        busy = f"{np.count_nonzero(load)} of {len(load)}"
        balance = f"{load.max() / load.mean():.2f}" if load.any() else None
        rows.append([entry["kernel"], entry["launches"], f"{traffic.sum():,}", f"{products.sum():,}", busy, balance])
    return ["kernel", "launches", "bytes", "multiply-adds", "cores used", "busiest / mean"], rows
