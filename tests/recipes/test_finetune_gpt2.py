import json

import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import perfkit
import processes

RECIPES = processes.TESTS.parent / "recipes"
CONFIG = {"vocab_size": 8, "n_positions": 16, "n_embd": 16, "n_head": 2, "n_layer": 2}
WORDS = ["?", "the", "quick", "fox", "jumps", "over", "lazy", "dög"]


@pytest.fixture
def recipe(monkeypatch):
    monkeypatch.syspath_prepend(RECIPES)
    import finetune_gpt2

    return finetune_gpt2


@pytest.fixture
def folder(recipe, tmp_path):
    """A tiny model, laid out as a published one is."""
    (folder := tmp_path / "model").mkdir()
    tensors = {
        ".".join(map(str, [*path[:-1], "bias" if path[-1] == "bias" else "weight"])): np.asarray(variable[...])
        for path, variable in nnx.to_flat_state(nnx.state(recipe.GPT2(recipe.Config(**CONFIG))))
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    words = {"type": "WordLevel", "vocab": {word: n for n, word in enumerate(WORDS)}, "unk_token": "?"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": words}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.mark.slow
def test_distilgpt2_gives_the_logits_of_transformers(recipe):
    """The figures are those of transformers 5.27.1 on PyTorch 2.13."""
    name = "distilbert/distilgpt2"
    try:
        recipe.fetch(name, "model.safetensors")
    except ValueError as error:
        pytest.skip(str(error))
    text = "A restarted run takes its first step without tracing, and the loss goes on falling."
    tokens, model = np.array([recipe.load_tokenizer(name).encode(text).ids]), recipe.load_model(name)
    logits = np.asarray(nnx.jit(recipe.GPT2.__call__)(model, tokens))[0]
    expected = [[-31.1439, -28.8644, -31.0009], [-69.2456, -64.5870, -67.5642], [-69.8936, -65.4386, -59.4414]]
    np.testing.assert_allclose(logits[[0, 5, -1]][:, [0, 262, 50256]], expected, atol=2e-3)
    assert logits.argmax(-1)[:8].tolist() == [383, 286, 13, 13, 1295, 13592, 1178, 13]
    assert recipe.eval_step(model, tokens) == pytest.approx(6.78248, abs=1e-3)


@pytest.mark.slow
def test_it_learns_and_resumes_warm_without_the_pretrained_weights(folder, tmp_path):
    def train(steps, encoding, newline):
        (tmp_path / "text").write_text((" ".join(WORDS[1:]) + "\n") * 40, encoding, newline=newline)
        options = ["--model", folder, "--directory", tmp_path / "run", "--report", tmp_path / "report", "--tune", 5]
        options += ["--steps", steps, "--context", 8, "--sample", 4, "--learning-rate", 0.01, "--memory-budget", "1MB"]
        cache = tmp_path / f"cache{steps}"
        process = processes.start(RECIPES / "finetune_gpt2.py", tmp_path / "text", *options, PERFKIT_CACHE_DIR=cache)
        out, err = processes.wait(process)
        assert process.returncode == 0 and "Sample:" in out, err[-3000:]
        return json.loads((tmp_path / "report").read_text())

    first = train(15, "utf-8-sig", "\n")
    (folder / "model.safetensors").unlink()
    second = train(20, "utf-16", "\r\n")
    assert (second["first"], second["source"], second["traced"]) == (15, "checkpoint", False)
    assert second["held_out"][0] < first["held_out"][1] < first["held_out"][0] - 1
    assert second["memory_bytes"] == first["memory_bytes"] <= 10**6


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", "[1]", "not a JSON object"),
        ("config.json", '{"model_type": "llama"}', "model_type='llama'"),
        ("config.json", json.dumps({**CONFIG, "n_layer": 3}), "h/2/.* not in the source"),
        ("config.json", json.dumps({**CONFIG, "n_head": "two"}), "n_head='two'"),
        ("config.json", json.dumps({**CONFIG, "n_layer": 1}), r"has h\.1\..* no place"),
        ("config.json", json.dumps({**CONFIG, "n_head": 3}), "does not divide"),
        ("model.safetensors", "text", "damaged"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("tokenizer.json", "{}", "not a tokenizer"),
    ],
)
def test_a_bad_folder_is_named(recipe, folder, name, content, message):
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises((ValueError, perfkit.CheckpointError), match=message):
        recipe.load_tokenizer(str(folder))
        recipe.load_model(str(folder))


@pytest.mark.parametrize(
    ("name", "dtype", "message"), [("wte.weight", np.int8, "gives int8"), ("lm_head.weight", np.float32, "tied")]
)
def test_weights_that_would_be_misread_are_refused(recipe, folder, name, dtype, message):
    save_file({**load_file(folder / "model.safetensors"), name: np.ones((8, 16), dtype)}, folder / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        recipe.load_model(str(folder))


@pytest.mark.parametrize("text", ["", "line\n" * 40_000, "x" * 200_000], ids=len)
def test_pieces_lose_nothing(recipe, text):
    pieces = list(recipe.pieces(text))
    assert "".join(pieces) == text and all(len(piece) <= recipe.PIECE_CHARACTERS for piece in pieces)
