"""Continue a prompt with a pretrained Llama, and with an adapter from finetune_lora.py if you name one.

It needs perfkit's extra "recipes". The first run downloads the model, which for SmolLM2-135M is 270 MB.
"""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from finetune_gpt2 import fetch, load_tokenizer
from flax import nnx
from gpt_nnx import print_sample, run_in_terminal
from rich.console import Console

import perfkit

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The settings of a config.json that this model is written for.
SUPPORTED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "rope_scaling": None,
    "rope_type": "default",
}
NAMES = [
    ("model.embed_tokens.weight", "embed_tokens/embedding"),
    ("model.layers.{i}.{block}.{projection}.weight", "layers/{i}/{block}/{projection}/kernel", "transpose"),
    ("model.layers.{i}.{which}_layernorm.weight", "layers/{i}/{which}_layernorm/scale"),
    ("model.norm.weight", "norm/scale"),
]
HEAD_NAME = ("lm_head.weight", "lm_head/kernel", "transpose")

ADAPTED = ("q_proj", "v_proj")
ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
# The names of the library PEFT, which can then load the adapter too.
ADAPTER_NAMES = [
    ("base_model.model.model.layers.{i}.self_attn.{p}.lora_A.weight", "layers/{i}/self_attn/{p}/lora_a", "transpose"),
    ("base_model.model.model.layers.{i}.self_attn.{p}.lora_B.weight", "layers/{i}/self_attn/{p}/lora_b", "transpose"),
]


class Config(NamedTuple):
    """The model's settings, named as in config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    tie_word_embeddings: bool = False


def linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)


def rotate(x: jax.Array, theta: float) -> jax.Array:
    """Apply rotary position embeddings to an array of (batch, position, head, feature)."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * theta ** (-jnp.arange(half) / half)
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Attention(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.head_dim = config.head_dim
        self.theta = config.rope_theta
        self.q_proj = linear(config.hidden_size, config.num_attention_heads * config.head_dim, rngs)
        self.k_proj = linear(config.hidden_size, config.num_key_value_heads * config.head_dim, rngs)
        self.v_proj = linear(config.hidden_size, config.num_key_value_heads * config.head_dim, rngs)
        self.o_proj = linear(config.num_attention_heads * config.head_dim, config.hidden_size, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        by_head = (*x.shape[:2], -1, self.head_dim)
        query = rotate(self.q_proj(x).reshape(by_head), self.theta)
        key = rotate(self.k_proj(x).reshape(by_head), self.theta)
        value = self.v_proj(x).reshape(by_head)
        mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        return self.o_proj(mixed.reshape(*x.shape[:2], -1))


class MLP(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.gate_proj = linear(config.hidden_size, config.intermediate_size, rngs)
        self.up_proj = linear(config.hidden_size, config.intermediate_size, rngs)
        self.down_proj = linear(config.intermediate_size, config.hidden_size, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.input_layernorm = nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)
        self.self_attn = Attention(config, rngs)
        self.post_attention_layernorm = nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)
        self.mlp = MLP(config, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nnx.Module):
    """A Llama of stock layers. Its attributes have the names of the published weights."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.embed_tokens = nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs)
        self.layers = nnx.List([Layer(config, rngs) for _ in range(config.num_hidden_layers)])
        self.norm = nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)
        self.is_tied = config.tie_word_embeddings
        if not self.is_tied:
            self.lm_head = linear(config.hidden_size, config.vocab_size, rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.logits(self.hidden(tokens))

    def hidden(self, tokens: jax.Array) -> jax.Array:
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.norm(x)

    def logits(self, hidden: jax.Array) -> jax.Array:
        if self.is_tied:
            return self.embed_tokens.attend(hidden)
        return self.lm_head(hidden)


def read_object(file: Path) -> dict[str, Any]:
    try:
        return {**json.loads(file.read_bytes())}
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{file} is not a JSON object: {error}") from None


def load_config(model: str) -> Config:
    file = fetch(model, "config.json")
    given = read_object(file)
    if isinstance(given.get("rope_parameters"), dict):  # Where transformers 5 keeps rope_theta and rope_type.
        given |= given["rope_parameters"]
    for name, value in SUPPORTED.items():
        if given.get(name, value) != value:
            raise ValueError(f"{file} has {name}={given[name]!r}, and this recipe supports only {value!r}.")

    settings = {name: given[name] for name in Config._fields if given.get(name) is not None}
    for name, value in settings.items():
        kind = Config.__annotations__[name]
        if not isinstance(value, int | kind) or (kind is not bool and value <= 0):
            raise ValueError(f"{file} has {name}={value!r}, which is no valid {kind.__name__} for it.")
    try:
        heads = settings["num_attention_heads"]
        config = Config(**{"num_key_value_heads": heads, "head_dim": settings["hidden_size"] // heads, **settings})
    except (KeyError, TypeError) as error:
        raise ValueError(f"{file} lacks one of a Llama's sizes: {error}") from None
    if heads % config.num_key_value_heads or config.head_dim % 2:
        raise ValueError(f"{file} needs num_key_value_heads that divide num_attention_heads, and an even head_dim.")
    return config


def weights_folder(model: str) -> Path:
    """The folder with the weights of `model`, which is a folder or a name on the Hugging Face Hub."""
    folder = Path(model).expanduser()
    if folder.exists():
        return folder
    import huggingface_hub

    return Path(huggingface_hub.snapshot_download(model, allow_patterns="model*.safetensors*"))


def load_model(model: str, config: Config) -> Llama:
    names = NAMES if config.tie_word_embeddings else [*NAMES, HEAD_NAME]
    network, report = perfkit.load_weights(lambda: Llama(config, nnx.Rngs(0)), weights_folder(model), names=names)
    # Some files repeat a tied head, or hold the rotary frequencies.
    unused = [name for name in report.unused if not name.endswith((HEAD_NAME[0], ".inv_freq"))]
    if unused:
        raise ValueError(f"{model} has {unused[0]}, which its config has no place for.")
    return network


def add_adapter(model: Llama, rank: int, rngs: nnx.Rngs) -> None:
    """Put a low-rank update, which starts at zero, beside some of each layer's projections."""
    for layer in model.layers:
        for name in ADAPTED:
            base = getattr(layer.self_attn, name)
            adapted = nnx.LoRA(base.in_features, rank, base.out_features, base_module=base, rngs=rngs)
            setattr(layer.self_attn, name, adapted)


def save_adapter(adapter: nnx.State, rank: int, model: str, folder: Path) -> None:
    perfkit.save_weights(adapter, folder / ADAPTER_FILE, names=ADAPTER_NAMES)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model,
        "r": rank,
        "lora_alpha": rank,  # PEFT scales the update by lora_alpha / r.
        "target_modules": ADAPTED,
    }
    (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2))


def load_adapter(model: Llama, folder: Path) -> None:
    settings = read_object(folder / ADAPTER_CONFIG)
    rank = settings.get("r")
    if type(rank) is not int or rank < 1 or settings.get("lora_alpha") != rank or settings.get("use_rslora"):
        raise ValueError(f"{folder / ADAPTER_CONFIG} needs a rank r, and a lora_alpha that equals it.")
    add_adapter(model, rank, nnx.Rngs(0))
    adapter, report = perfkit.load_weights(nnx.state(model, nnx.LoRAParam), folder / ADAPTER_FILE, names=ADAPTER_NAMES)
    if report.unused:
        raise ValueError(f"{folder} has {report.unused[0]}, and this recipe adapts only {' and '.join(ADAPTED)}.")
    nnx.update(model, adapter)


@perfkit.compile(roll=False)
def likeliest_next_token(model: Llama, window: jax.Array, length: int) -> jax.Array:
    return model.logits(model.hidden(window[None])[0, length - 1]).argmax()


def continue_prompt(args: argparse.Namespace, console: Console) -> None:
    config = load_config(args.model)
    tokenizer = load_tokenizer(args.model)
    prompt = list(tokenizer.encode(args.prompt).ids)
    if not prompt or max(prompt) >= config.vocab_size or len(prompt) + args.sample > config.max_position_embeddings:
        raise ValueError(f"The prompt needs tokens that {args.model} knows, and must fit its positions with --sample.")
    model = load_model(args.model, config)
    if args.adapter:
        load_adapter(model, args.adapter.expanduser())
    window = np.array(prompt + [0] * args.sample, np.int32)
    for length in range(len(prompt), len(window)):
        window[length] = likeliest_next_token(model, window, length)
    print_sample(tokenizer.decode(window.tolist()), console)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="def median(values):", help="the text to continue")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--adapter", type=Path, help="a folder that finetune_lora.py exported")
    parser.add_argument("--sample", type=int, default=32, help="tokens to generate")
    args = parser.parse_args()
    if args.sample < 1:
        parser.error("--sample must be positive")
    run_in_terminal(continue_prompt, args)


if __name__ == "__main__":
    main()
