"""GroupQueryAttention in standard operators, against onnxruntime's own over several calls."""

import numpy as np
import onnxruntime as ort
import pytest

from moe_fuse.ascend import conversion
from moe_fuse.ascend.lowering import for_atc, lower
from moe_fuse.ascend.toolchain.preflight import find_problems
from tests.ascend.helpers import SOC, normal, parse, run_stock, saved, worst_token_error, written
from tests.corpus import EXPORTS

APART, PACKED = "q, k, v, pk, pv, last, total", 'packed, "", "", pk, pv, last, total'
TURNS = "do_rotary=1"


def model_of(attributes, inputs, width=16):
    cache = f"float[B,{32 // width},?,{width}]"
    graph = f"""(float[B,S,64] q, float[B,S,32] k, float[B,S,32] v, {cache} pk, {cache} pv,
        int32[B] last, int32 total) => (float[B,S,64] y, {cache} keys, {cache} values) {{
        packed = Concat<axis=2>(q, k, v)
        y, keys, values = com.microsoft.GroupQueryAttention
            <num_heads={64 // width}, kv_num_heads={32 // width}{attributes}>({inputs}) }}"""
    angles = normal(64, 8)
    return parse(graph, cos=np.cos(angles), sin=np.sin(angles), sinks=normal(4))


# The lengths of the prompts, and the tokens of each call.
ALONE, RAGGED = ([5], (5, 1, 3, 9, 1, 1, 1)), ([6, 2], (6, 1, 1, 1))
WINDOWED = "local_window_size=4, sliding_window_cache=1"


@pytest.mark.parametrize(
    ("attributes", "inputs", "width", "room", "first", "calls"),
    [
        ("", APART, 16, 0, *RAGGED),
        (f", {TURNS}", f"{APART}, cos, sin", 32, 0, *ALONE),  # half of each head is turned
        (f", {TURNS}, scale=0.4, softcap=2.0", f"{PACKED}, cos, sin", 16, 30, *RAGGED),
        (f", {TURNS}, rotary_interleaved=1, local_window_size=3", f"{APART}, cos, sin", 32, 24, *ALONE),
        (f", {TURNS}, {WINDOWED}", f'{PACKED}, cos, sin, "", "", sinks', 16, 4, *ALONE),
        (f", {WINDOWED}", APART, 16, 6, *ALONE),
    ],
)
def test_each_side_continues_from_its_own_cache(attributes, inputs, width, room, first, calls, tmp_path):
    source = saved(model_of(attributes, inputs, width), tmp_path)
    draft = lower(source)
    assert find_problems(for_atc(draft.proto)) == []
    sessions = [ort.InferenceSession(path) for path in (source.path, written(draft, tmp_path))]
    caches = [[np.full((len(first), 32 // width, room, width), filler, np.float32)] * 2 for filler in (0, np.nan)]
    lengths, rng = np.array(first) - calls[0], np.random.default_rng(0)
    for tokens in calls:
        lengths += tokens
        feeds = {
            name: rng.standard_normal((len(first), tokens, n), np.float32)
            for name, n in zip("qkv", (64, 32, 32), strict=True)
        }
        feeds |= {"last": (lengths - 1).astype(np.int32), "total": np.array(lengths.max(), np.int32)}
        results = [each.run(None, feeds | {"pk": k, "pv": v}) for each, (k, v) in zip(sessions, caches, strict=True)]
        (expected, *theirs), (found, *ours) = results
        real = np.arange(tokens) < lengths[:, None]
        assert worst_token_error(found[real], expected[real]) < 1e-5
        for our, their in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(our[our != 0], their[our != 0], atol=1e-5)
        caches = [theirs, ours]


def test_it_reaches_the_fused_operators(tmp_path):
    notes = lower(saved(model_of(f", {TURNS}", f"{PACKED}, cos, sin"), tmp_path), "fp16").notes
    assert "1 FusedInferAttentionScore, 2 RotaryPositionEmbedding" in notes[-1]


def test_an_export_of_onnxruntime_genai_converts(tmp_path):
    export = EXPORTS["gptoss_contrib_qmoe_int4"]
    assert conversion.emit(export.path, tmp_path, soc=SOC).agreement["worst_error"] < 1e-4
    found, expected = (run_stock(path, export.inputs())[0] for path in (tmp_path / "model.atc.onnx", export.path))
    assert worst_token_error(found, expected) < 1e-4
