"""Hybrid and multimodal models, and before a release every MoE family that transformers has."""

import numpy as np
import pytest
import torch

import moe_fuse
from moe_fuse.calibration import samples
from moe_fuse.models import generation
from moe_fuse.models.export.options import StaticShape
from moe_fuse.models.export.pipeline import export
from tests.export.families import moe_families, save_family
from tests.export.test_generation import PADDED_BATCH, assert_same_generation

IDS = np.random.default_rng(0).integers(3, 64, size=90)  # more than a chunk of any recurrence
REFUSED = {
    "dbrx": "branches on the values of tensors",
    "diffusion_gemma": "a token at a time",
    "doge": "fixes its batch",
    "inkling2": "holds only while tokens < 4",
    "inkling2_loop": "holds only while tokens < 4",
    "kolibri1_1": r"holds only while tokens \+ past <= ",
    "minimax": "cache of its own",
    "nllb-moe": "has an encoder",
    "openai_privacy_filter": "no class that predicts the next token",
    "switch_transformers": "has an encoder",
    "unlimited_ocr": "sliding-window cache of its own",
    "vitpose_backbone": "no class that predicts the next token",
}


def assert_pytorchs_logits(ours, model, start=0):
    """Feeds a prompt, a token and the rest."""
    with torch.no_grad():
        expected = getattr(model, "thinker", model)(input_ids=torch.tensor(IDS[None]), use_cache=False).logits[
            0, start:
        ]
    actual = np.concatenate([ours.feed(part, all_logits=True) for part in np.split(IDS[start:], [7, 8])])
    errors = np.linalg.norm(actual - expected.numpy(), axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() < 1e-4


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """A multimodal checkpoint with linear attention, whose third layer repeats its first."""
    home, kinds = tmp_path_factory.mktemp("hybrid"), ["linear_attention", "full_attention", "linear_attention"]
    model = save_family(home / "in", "qwen3_5_moe", num_hidden_layers=3, layer_types=kinds)
    export(home / "in", home / "out")
    return model, home / "out"


def test_a_hybrid_carries_its_state(hybrid, tmp_path):
    model, folder = hybrid
    assert "written in place" in moe_fuse.convert(folder, tmp_path, for_="cpu")["for_cpu"][1]
    for each in (folder, tmp_path):
        assert not (each / "genai_config.json").exists()
        assert_same_generation(generation.load(each), model, **PADDED_BATCH)
        ours = moe_fuse.load(each, threads=1)
        ours.feed(IDS[:20])
        # The state goes on from its end, but cannot be cut back.
        assert ours._decoder.rewind(IDS.tolist()) == 20
        assert_pytorchs_logits(ours, model, start=20)
        assert ours._decoder.rewind(IDS[:50].tolist()) == 0
        assert_pytorchs_logits(ours, model)


def test_a_hybrid_is_calibrated_through_its_recurrences(hybrid, tmp_path):
    model, folder = hybrid
    blocks = moe_fuse.convert(folder, tmp_path, for_="cpu", weights="int4")["blocks"]
    tokens = samples.WINDOWS * samples.WINDOW * model.config.get_text_config().num_experts_per_tok
    assert [sum(block["calibration_tokens"]) for block in blocks] == [tokens] * 3


def test_padding_cannot_enter_a_static_hybrid(hybrid, tmp_path):
    with pytest.raises(moe_fuse.MoeFuseError, match="--batch and --tokens must be 1"):
        export(hybrid[1].with_name("in"), tmp_path, static=StaticShape(16, tokens=4))


@pytest.mark.release
@pytest.mark.parametrize("family", ["granitemoehybrid", "qwen3_5_moe"])
def test_a_static_hybrid(tmp_path, family):
    model = save_family(tmp_path / "in", family)
    export(tmp_path / "in", tmp_path / "out", static=StaticShape(len(IDS)))
    assert_pytorchs_logits(moe_fuse.load(tmp_path / "out", threads=1), model)


@pytest.mark.release
def test_rotary_embeddings_that_change_with_the_position(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 40, "factor": 4.0}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "short_mscale": 1.1, "long_mscale": 1.3}
    model = save_family(tmp_path / "in", "phimoe", rope_parameters=rope, max_position_embeddings=160)
    export(tmp_path / "in", tmp_path / "out")
    for ids in (IDS[:30], IDS):
        with torch.no_grad():
            expected = model(torch.tensor(ids[None])).logits[0, -1:]
        np.testing.assert_allclose(moe_fuse.load(tmp_path / "out", threads=1).feed(ids), expected, atol=1e-4)


@pytest.mark.release
@pytest.mark.parametrize("family", [family for family in [*moe_families(), "llama4_text"] if family not in REFUSED])
def test_the_family_gives_pytorchs_logits(tmp_path, family):
    model = save_family(tmp_path / "in", family)
    result = export(tmp_path / "in", tmp_path / "out")
    assert result.report["blocks"]
    assert {block["status"] for block in result.report["blocks"]} <= {"fused", "experts-fused"}
    assert_pytorchs_logits(moe_fuse.load(tmp_path / "out", threads=1), model)


@pytest.mark.release
@pytest.mark.parametrize("family", REFUSED)
def test_the_family_is_refused_without_its_weights(tmp_path, family):
    save_family(tmp_path / "in", family)
    for weights in tmp_path.glob("in/*.safetensors"):
        weights.unlink()
    with pytest.raises(moe_fuse.MoeFuseError, match=REFUSED[family]):
        export(tmp_path / "in", tmp_path / "out")


def test_at_least_65_families_are_exported():
    assert len(set(moe_families()) - set(REFUSED)) >= 65
