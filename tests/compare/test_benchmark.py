"""What `bench` reports and refuses. No test depends on a speed."""

import pytest

import moe_fuse
from moe_fuse.compare import benchmark
from tests.compare import samples
from tests.corpus import EXPORTS


def test_it_times_the_original_the_kernels_and_the_bodies(pair):
    result = moe_fuse.bench(*pair, tokens=[1, 5], seconds=0)
    assert [timing["tokens"] for timing in result["timings"]] == [1, 5]
    assert all(timing[column] > 0 for timing in result["timings"] for column in ("original", "kernels", "portable"))
    assert "moe-fuse kernels" in result["backends"]["kernels"]
    assert "function bodies" in result["backends"]["portable"]


def test_a_wrong_answer_is_not_timed(pair, tmp_path):
    with pytest.raises(moe_fuse.CheckError, match="nothing was timed"):
        moe_fuse.bench(*samples.with_changed_expert(pair, tmp_path, layer=0, expert=1), seconds=0)


def test_a_static_model_is_timed_at_its_own_size(tmp_path):
    result = moe_fuse.bench(*samples.fuse(EXPORTS["mixtral_gather_static_external"].path, tmp_path), seconds=0)
    assert [timing["tokens"] for timing in result["timings"]] == [38]
    assert "fixed shapes" in result["notes"][0]


def test_an_original_that_fails_at_one_token_is_left_out_there(tmp_path):
    result = moe_fuse.bench(*samples.fuse(EXPORTS["qwen3moe_block_loop_hitlist"].path, tmp_path), tokens=[1], seconds=0)
    assert result["timings"][0]["original"] is None
    assert result["timings"][0]["kernels"] > 0
    assert "At 1 tokens" in result["notes"][0]


def test_an_original_that_would_fill_the_memory_is_left_out(pair, monkeypatch):
    monkeypatch.setattr(benchmark, "_MEMORY_SHARE", 0)
    result = moe_fuse.bench(*pair, tokens=[4], seconds=0)
    assert result["timings"][0]["original"] is None
    assert any("would copy" in note for note in result["notes"])
