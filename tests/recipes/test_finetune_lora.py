import argparse
import json
import signal

import jax
import numpy as np
import pytest
from flax import nnx
from rich.console import Console
from safetensors.numpy import load_file

import perfkit
import processes

RECIPES = processes.TESTS.parent / "recipes"
WORDS = ["?", "the", "quick", "fox", "jumps", "over", "lazy", "dög"]
CONFIG = {
    "vocab_size": 8,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
# Runs the recipe, and sends it SIGTERM during its third step.
STOPPED = """
import signal, sys
sys.path.insert(0, {recipes!r})
import finetune_lora

track = finetune_lora.perfkit.Monitor.track

def with_a_signal(*args):
    for count, batch in enumerate(track(*args), 1):
        if count == 3:
            signal.raise_signal({number})
        yield batch

finetune_lora.perfkit.Monitor.track = with_a_signal
finetune_lora.main()
"""


@pytest.fixture
def recipe(monkeypatch):
    monkeypatch.syspath_prepend(RECIPES)
    import finetune_lora

    return finetune_lora


@pytest.fixture
def folder(recipe, tmp_path):
    """A tiny model, laid out as a published one is."""
    llama = recipe.llama
    folder = tmp_path / "model"
    model = llama.Llama(llama.Config(**CONFIG, head_dim=4), nnx.Rngs(1))
    perfkit.save_weights(model, folder / "model.safetensors", names=[*llama.NAMES, llama.HEAD_NAME])
    (folder / "config.json").write_text(json.dumps(CONFIG))
    words = {"type": "WordLevel", "vocab": {word: n for n, word in enumerate(WORDS)}, "unk_token": "?"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": words}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.mark.slow
def test_smollm2_gives_the_logits_of_transformers(recipe):
    """The figures are those of transformers 5.27.1 on PyTorch 2.13, in float32."""
    llama = recipe.llama
    try:
        config = llama.load_config(llama.DEFAULT_MODEL)
    except ValueError as error:
        pytest.skip(str(error))
    text = "A restarted run takes its first step without tracing, and the loss goes on falling."
    tokens = np.array([recipe.encode(text, recipe.load_tokenizer(llama.DEFAULT_MODEL))])
    model = llama.load_model(llama.DEFAULT_MODEL, config)
    logits = np.asarray(perfkit.compile(llama.Llama.__call__, roll=True)(model, tokens))[0]
    expected = [[12.9222, 18.1934, -0.4215], [7.8293, 14.3826, 0.9193], [9.0907, 13.4842, 4.7987]]
    np.testing.assert_allclose(logits[[0, 5, -1]][:, [0, 260, 49151]], expected, atol=2e-3)
    assert logits.argmax(-1)[:8].tolist() == [28, 260, 260, 260, 216, 655, 216, 288]


@pytest.mark.slow
def test_stopped_twice_it_has_the_losses_and_the_order_of_an_unbroken_run(recipe, folder, tmp_path):
    paragraphs = [" ".join(np.roll(WORDS[1:], n)[: 3 + n % 5]) for n in range(15)]
    (tmp_path / "text").write_text("\n\n".join(paragraphs), "utf-8")
    stopped = tmp_path / "stopped.py"
    stopped.write_text(STOPPED.format(recipes=str(RECIPES), number=int(signal.SIGTERM)))

    def train(program, run, start):
        options = ["--model", folder, "--directory", tmp_path / run, "--report", tmp_path / "report", "--steps", 8]
        options += ["--context", 8, "--rank", 2, "--learning-rate", 0.03, "--save-every", 4]
        process = processes.start(program, tmp_path / "text", *options, PERFKIT_CACHE_DIR=tmp_path / f"cache{start}")
        _, err = processes.wait(process)
        assert process.returncode == 0, err[-3000:]
        return json.loads((tmp_path / "report").read_text())

    parts = [train(stopped, "broken", start) for start in range(3)]
    whole = train(RECIPES / "finetune_lora.py", "whole", 0)
    assert [(part["first"], part["source"], part["traced"]) for part in parts[1:]] == [
        (3, "checkpoint", False),
        (6, "checkpoint", False),
    ]
    for key in "losses", "batches":
        assert [value for part in parts for value in part[key]] == whole[key]
    assert whole["held_out"]["8"] < whole["held_out"]["0"]

    broken, unbroken = (load_file(tmp_path / run / "adapter/adapter_model.safetensors") for run in ("broken", "whole"))
    assert len(unbroken) == 12 and jax.tree.all(jax.tree.map(np.array_equal, broken, unbroken))
    _, report = perfkit.load_weights({}, tmp_path / "whole")
    assert not [name for name in report.unused if "kernel" in name or "embedding" in name]

    llama = recipe.llama
    model = llama.load_model(str(folder), llama.load_config(str(folder)))
    llama.load_adapter(model, tmp_path / "whole/adapter")
    args = arguments(folder, tmp_path / "text")
    loss = recipe.held_out_loss(model, recipe.read_examples(args, Console())[1], args)
    assert loss == pytest.approx(whole["held_out"][str(whole["best"])], rel=1e-5)


def arguments(folder, text):
    options = {"context": 8, "batch": 4, "microbatches": 2, "report": None}
    return argparse.Namespace(model=str(folder), text=text, directory=folder / "run", **options)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_only_a_completion_has_labels(encoding, newline, recipe, folder):
    line = json.dumps({"prompt": "the lazy dög", "completion": "jumps over"}, ensure_ascii=False)
    (folder / "data.jsonl").write_text(f"{line}\n\n{line}\n", encoding, newline=newline)
    (example,), _ = recipe.read_examples(arguments(folder, folder / "data.jsonl"), Console())
    row = recipe.as_row(example, 6)
    assert (row["tokens"].tolist(), row["labels"].tolist()) == ([1, 6, 7, 4, 0, 0], [-1, -1, 4, 5, -1, -1])


@pytest.mark.parametrize("line", ["{", "[]", '{"prompt": "the"}', '{"prompt": "the", "completion": 1}'])
def test_a_bad_line_is_named(line, recipe, folder):
    (folder / "data.jsonl").write_text('{"prompt": "the", "completion": "fox"}\n' + line)
    with pytest.raises(ValueError, match=r"Line 2 of .*data\.jsonl"):
        recipe.read_examples(arguments(folder, folder / "data.jsonl"), Console())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "model_type='gpt2'"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "rope_type='llama3'"),
        ({"hidden_size": "wide"}, "hidden_size='wide'"),
        ({"vocab_size": None}, "vocab_size"),
        ({"num_key_value_heads": 3}, "divide"),
        ({"num_hidden_layers": 4}, "layers/3/"),
        ({"num_hidden_layers": 2}, r"model\.layers\.2\..* no place"),
    ],
    ids=str,
)
def test_a_config_that_would_be_misread_is_named(change, message, recipe, folder):
    (folder / "config.json").write_text(json.dumps(CONFIG | change))
    with pytest.raises(ValueError, match=message):
        recipe.llama.load_model(str(folder), recipe.llama.load_config(str(folder)))
