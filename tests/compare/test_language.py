import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import moe_fuse
from moe_fuse import MoeFuseError
from moe_fuse.cli.diff import say_diff
from tests.compare import samples
from tests.compare.samples import editing, editing_weight
from tests.corpus import EXPORTS

IDS = np.random.default_rng(0).integers(512, size=3 * 512 + 7)


@pytest.fixture(scope="module")
def folder(pair, tmp_path_factory):
    """An int4 model with a tokenizer that reads numbers, and a text."""
    folder = tmp_path_factory.mktemp("language")
    samples.fuse(pair.original, folder, weights="int4")
    tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(512)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "text").write_text(" ".join(map(str, IDS)), "utf-8-sig")
    return folder


@pytest.fixture(scope="module")
def result(pair, folder):
    return moe_fuse.diff(pair.fused, folder, text=folder / "text")


def test_the_figures_are_those_of_running_both_models_by_hand(pair, folder, result):
    windows = IDS[:-7].reshape(3, 512)
    sessions = (moe_fuse.session(path) for path in (pair.fused, folder / "model.fused.onnx"))
    powers = (np.exp(s.run(None, {"input_ids": windows})[0][:, 256:-1].astype(float)) for s in sessions)
    p, q = (part / part.sum(-1, keepdims=True) for part in powers)
    divergence = (p * np.log(p / q)).sum(-1)
    by_hand = {
        "tokens": 3 * 255,
        "original_perplexity": np.exp(-np.log(np.take_along_axis(p, windows[:, 257:, None], 2)).mean()),
        "fused_perplexity": np.exp(-np.log(np.take_along_axis(q, windows[:, 257:, None], 2)).mean()),
        "kl_mean": divergence.mean(),
        "kl_99": np.quantile(divergence, 0.99),
        "top1_agreement": (p.argmax(-1) == q.argmax(-1)).mean(),
    }
    assert result["passed"]
    assert {key: result["text"][key] for key in by_hand} == pytest.approx(by_hand, rel=1e-3)
    first, second, third = result["text"]["changed_routing"]
    assert first == 0 < second < third < 0.5


def test_the_terminal_and_the_page_show_them(result, capsys):
    say_diff(result)
    for shown in (capsys.readouterr().out, moe_fuse.html_report(result)):
        assert f"{result['text']['fused_perplexity']:.3f}" in shown
        assert f"{result['text']['changed_routing'][2]:.2%}" in shown


def test_one_dead_expert_fails(pair, folder, tmp_path):
    shutil.copy(folder / "tokenizer.json", tmp_path)
    with editing(folder / "model.fused.onnx", tmp_path / "dead.onnx") as model:
        last = [node for node in model.graph.node if node.op_type.startswith("GroupedMatmul")][-1]
        with editing_weight(model, last.input[6]) as scales:
            scales[5] = 0
    result = moe_fuse.diff(pair.original, tmp_path / "dead.onnx", text=folder / "text", tokens=64)
    assert (result["first_departure"], result["blocks"][2]["measured"]["suspect_expert"]) == (2, 5)


@pytest.mark.parametrize(("content", "message"), [(b"", "gives 0 tokens"), (b"\xff\xfe1\0", "not UTF-8")])
def test_bad_text_is_refused(pair, folder, tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(MoeFuseError, match=message):
        moe_fuse.diff(pair.original, folder, text=tmp_path / "text")


def test_text_needs_a_language_model_and_its_tokenizer(pair, folder, tmp_path):
    block = samples.fuse(EXPORTS["hand_gather_single"].path, tmp_path)
    for models_, message in ((pair, "has no tokenizer.json"), (block, "reads no text")):
        with pytest.raises(MoeFuseError, match=message):
            moe_fuse.diff(*models_, text=folder / "text")
