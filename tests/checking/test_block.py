"""The check vetoes a wrong candidate however it came about. The candidates here are written without the pass."""

import dataclasses

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from moe_fuse.arrays import FLOAT32
from moe_fuse.checking import block
from moe_fuse.checking.gathered import Gathered
from moe_fuse.checking.subject import Candidate, Cut, Slot, Veto
from moe_fuse.operators import bodies
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import GroupedMatmul, MoECombine, MoEDispatch
from tests.soundness.net import FLOAT, Net

INT32 = np.dtype(np.int32)


class Block:
    """Experts of one product, whose router stays."""

    def __init__(self, opened, bias=0.0, fixed=None, experts=8, width=16):
        self.net = net = Net((fixed or "tokens",), experts, width)
        self.opened, self.fixed, self.weights = opened, fixed, net.random(experts, width, width)
        scores = net.Sigmoid(net.logits)
        _, self.ids = net.top_k(net.Add(scores, np.asarray(bias, np.float32)))
        self.mix = net.pick(scores, self.ids)

    def candidate(self, output, weights, ids=None, losses=()):
        builder, (experts, width, _) = Builder(21, "new/"), weights.shape
        plan = bodies.call(builder, MoEDispatch(experts), ids=(builder.cast(ids or self.ids, INT32), INT32))
        order, inverse, offsets = ((name, INT32) for name in plan)
        tensor = numpy_helper.from_array(weights.swapaxes(1, 2), "new/weights")
        operands = {"x": (self.net.x, FLOAT32), "weights": (tensor.name, FLOAT32), "offsets": offsets, "order": order}
        [rows] = bodies.call(builder, GroupedMatmul(width, width, k=2), **operands)
        bodies.call(builder, MoECombine(), rows=(rows, FLOAT32), inverse=inverse, mix=(self.mix, FLOAT32))
        builder.nodes[-1].output[0] = output
        return Candidate(builder.nodes, list(builder.functions.values()), [tensor], 21, plan[2], losses)

    def check(self, read=None, stored=None, expert=None, lossy=None, ids=None, **facts):
        net = self.net
        output = net.gather(self.mix, self.ids, [self.weights if stored is None else stored], expert or net.MatMul)

        def inputs(tokens):
            sizes = {net.x: net.width, net.logits: net.experts}
            return {name: Slot((self.fixed or tokens, size), FLOAT32) for name, size in sizes.items()}

        cut = dataclasses.replace(Cut(output, inputs, net.experts, 2, (net.x,), {net.logits: 1}), **facts)
        exact = self.candidate(output, self.weights if read is None else read, ids)
        rounded = None if lossy is None else self.candidate(output, lossy, losses=("int8",))
        source = self.opened(net.model(output))
        return block.check(source, cut, exact, rounded, source.path.parent)

    def with_expert_scaled(self, expert, factor):
        weights = self.weights.copy()
        weights[expert] *= factor
        return weights


@pytest.mark.parametrize("fixed", [None, 1, 300])
def test_a_true_candidate_passes_and_one_expert_slightly_off_does_not(fixed, opened):
    subject = Block(opened, fixed=fixed)
    verdict = subject.check()
    assert (verdict.error < 1e-5, verdict.tolerance, verdict.notes) == (True, 1e-4, ())
    with pytest.raises(Veto, match="differs from the original"):
        subject.check(subject.with_expert_scaled(7, 1.001))


def test_an_expert_is_reached_against_its_selection_bias(opened):
    subject = Block(opened, bias=[-0.97, 0, 0, 0, 0, 0, 0, 0])
    with pytest.raises(Veto, match="differs from the original"):
        subject.check(subject.with_expert_scaled(0, 2))


def test_an_expert_that_can_never_be_chosen_is_noted(opened):
    assert Block(opened, bias=[-2, 0, 0, 0, 0, 0, 0, 0]).check().notes == (
        "no probe could reach 1 of the 8 experts, so they were not run",
    )


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_reference_that_is_not_finite_is_no_agreement(fault, opened):
    subject = Block(opened)
    subject.weights[3, 0, 0] = fault
    with pytest.raises(Veto, match="not all finite"):
        subject.check()


def test_the_reference_reads_the_stored_bytes_through_its_own_nodes(opened):
    subject = Block(opened)
    subject.weights[1, 0, 0] = 1000
    saturated = subject.net.through(subject.weights, TensorProto.FLOAT8E4M3FN, FLOAT)
    as_read = np.clip(subject.weights, -448, 448).astype("float8_e4m3fn").astype(np.float32)
    subject.check(as_read, saturated)
    as_read[1, 0, 0] = 1000
    with pytest.raises(Veto, match="differs from the original"):
        subject.check(as_read, saturated)


def test_a_clamp_that_the_candidate_lacks_is_met(opened):
    subject = Block(opened)
    with pytest.raises(Veto, match="differs from the original"):
        subject.check(expert=lambda *operands: subject.net.Min(subject.net.MatMul(*operands), 20.0))


def test_another_rule_for_ties_needs_consent(opened):
    subject = Block(opened)
    net = subject.net
    subject.mix = net.Expand(0.5, net.Shape(subject.ids))
    from_the_end = net.Sub(7, net.top_k(net.Gather(net.logits, np.arange(8)[::-1], axis=1))[1])
    subject.check(ids=from_the_end, keeps_ties=False)
    with pytest.raises(Veto, match="differs from the original"):
        subject.check(ids=from_the_end)


def test_a_lossy_candidate_is_measured_after_its_exact_twin(opened):
    subject = Block(opened)
    verdict = subject.check(lossy=subject.weights * np.float32(1.02))
    assert (verdict.error, verdict.tolerance) == (pytest.approx(0.02, rel=1e-3), 0.06)
    with pytest.raises(Veto, match="choose a higher one"):
        subject.check(lossy=subject.weights * np.float32(1.1))
    with pytest.raises(Veto, match="differs from the original"):
        subject.check(subject.with_expert_scaled(7, 1.001), lossy=subject.weights)


def test_a_static_export_that_would_gather_4_gigabytes_is_checked(opened, monkeypatch):
    monkeypatch.setattr(Gathered, "whole", None)
    assert Block(opened, fixed=2048, experts=4, width=512).check().error < 1e-5
