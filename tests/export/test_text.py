"""`moe-fuse generate` and `moe_fuse.load`, against transformers."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer

import moe_fuse
from moe_fuse.generating.sampling import Sampling
from moe_fuse.generating.text import Text
from moe_fuse.models.export.options import StaticShape
from tests.export.test_extra import run_without

TEMPLATE = (
    "{% for m in messages %}\n  {% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}\n"
    "{{ 'w1' if m.role == 'user' else 'w2' }} {% generation %}{{ m.content }}{% endgeneration %} {% endfor %}"
    "{% if add_generation_prompt %}w2{% endif %}"
)


@pytest.fixture
def chatty(exported, tmp_path):
    """A checkpoint, and a copy of its export that a test may edit."""
    model, folder, _ = exported("mixtral")
    shutil.copytree(folder, tmp_path / "chat")
    (tmp_path / "chat" / "chat_template.jinja").write_text(TEMPLATE)
    return model, tmp_path / "chat"


def edit(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def greedy(model, ids, count, **options):
    return model.generate(torch.tensor([ids]), max_new_tokens=count, pad_token_id=63, **options)[0, len(ids) :].tolist()


def words(tokens):
    return [f"w{token}" for token in tokens]


@pytest.mark.parametrize(
    "export",
    [("deepseek_v3",), ("gpt_oss", StaticShape(context=24, batch=2, tokens=4)), ("qwen3_moe", None, True)],
    ids=["dynamic", "static", "ort-fusions"],
)
def test_every_kind_of_export_gives_pytorchs_tokens(exported, export):
    model, folder, _ = exported(*export)
    ours = moe_fuse.load(folder, threads=1)
    for prompt in ([5, 9, 33, 2, 60, 7], [5, 9, 33, 8]):  # the second keeps three tokens of the first
        text = "".join(ours.generate(" ".join(words(prompt)), max_tokens=10, raw=True))
        assert text.split() == words(greedy(model, prompt, 10))
    assert (ours.answer.cached_tokens, ours.answer.finish) == (3, "length")


def test_a_chat_keeps_its_cache(chatty, run_command, monkeypatch):
    model, folder = chatty
    monkeypatch.setattr("sys.stdin", io.StringIO("w4 w9\r\n\nw7\n/reset\nw7\n"))
    status, output, errors = run_command("generate", folder, "--max-tokens", 5)
    first, second, fresh = (line.split() for line in output.splitlines())
    chat = [{"role": "user", "content": "w4 w9"}, {"role": "assistant", "content": " ".join(first)}]
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [*chat, {"role": "user", "content": "w7"}], add_generation_prompt=True
    )["input_ids"]
    assert (status, second, fresh) == (0, words(greedy(model, ids, 5)), words(greedy(model, [1, 7, 2], 5)))
    assert "Prompt: 4 tokens" in errors.splitlines()[1]
    assert "(8 more were cached)" in errors.splitlines()[1]


def test_the_checkpoints_settings_apply(chatty, run_command):
    model, folder = chatty
    expected = greedy(model, [4, 9], 12, repetition_penalty=3.0)
    edit(folder / "generation_config.json", repetition_penalty=3.0, eos_token_id=[expected[-1]])
    answer = json.loads(run_command("generate", folder, "w4 w9", "--raw", "--json")[1])
    assert (answer["tokens"], answer["finish"]) == (expected[: expected.index(expected[-1])], "stop")
    assert answer["text"].split() == words(answer["tokens"])


def test_a_full_context_keeps_the_text_so_far(chatty, run_command):
    model, folder = chatty
    edit(folder / "config.json", max_position_embeddings=6)
    status, output, errors = run_command("generate", folder, "w4 w9", "--raw")
    assert (status, output.split()) == (2, words(greedy(model, [4, 9], 5)))
    assert "the context is full: the model takes 6 tokens" in errors
    assert run_command("generate", folder, "w1 " * 7, "--raw")[:2] == (2, "")


def test_a_seed_repeats_a_sample(chatty):
    model = moe_fuse.load(chatty[1], threads=1)
    texts = ["".join(model.generate("w4", 12, temperature=1.0, seed=seed, raw=True)) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    ("sampling", "chances"),
    [
        (Sampling(1.0), [0.1, 0.4, 0.2, 0.3]),
        (Sampling(0.5), np.array([1, 16, 4, 9]) / 30),
        (Sampling(1.0, top_p=0.6), [0, 4 / 7, 0, 3 / 7]),
        (Sampling(1.0, top_k=3), [0, 4 / 9, 2 / 9, 3 / 9]),
    ],
)
def test_samples_follow_their_distribution(sampling, chances):
    rng, logits = np.random.default_rng(0), np.log([0.1, 0.4, 0.2, 0.3])
    counts = np.bincount([sampling.pick(logits, [], rng) for _ in range(2000)], minlength=4)
    np.testing.assert_allclose(counts / 2000, chances, atol=0.035)
    assert (counts == 0).tolist() == [chance == 0 for chance in chances]


def test_a_character_of_several_tokens_is_streamed_whole(tmp_path):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    text = Text(tmp_path)
    assert list(map(text.stream(text.encode("天天天")), text.encode(" 空é"))) == [" ", "", "", "空", "", "é"]


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda model: model.feed([]), "nothing to feed"),
        (lambda model: model.feed([3, 64]), "64 is no token"),
        (lambda model: model.feed([-1]), "-1 is no token"),
        (lambda model: model.generate("", raw=True), "prompt is empty"),
        (lambda model: model.generate("\udcff"), "not valid text"),
        (lambda model: model.generate("w1", temperature=-1), "temperature"),
        (lambda model: model.generate("w1", top_p=0), "top-p"),
        (lambda model: model.generate([{"role": "system", "content": ""}]), "no system role"),
    ],
)
def test_bad_input_is_named(chatty, call, reason):
    with pytest.raises(moe_fuse.MoeFuseError, match=reason):
        call(moe_fuse.load(chatty[1], threads=1))


@pytest.mark.parametrize("name", ["model.onnx", "config.json", "tokenizer.json", "export.json"])
def test_a_damaged_folder_is_named(chatty, run_command, name):
    path = chatty[1] / name
    path.unlink() if name == "export.json" else path.write_bytes(path.read_bytes()[:100])
    status, _, errors = run_command("generate", chatty[1], "w1")
    assert (status, len(errors.splitlines())) == (2, 1)
    assert name in errors


def test_generating_needs_no_pytorch(chatty):
    model, folder = chatty
    result = run_without(["torch", "transformers"], "generate", folder, "w4", "--max-tokens", 3)
    assert result.stdout.split() == words(greedy(model, [1, 4, 2], 3)), result.stderr
    assert "tokens/s" in result.stderr
