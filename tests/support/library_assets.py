"""Writes the models, tokenizer and text that the libraries' tests load, without the libraries."""

import json
import math

TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 256}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
LARGE = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 4}
LARGE |= {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}


def write_model(folder, sizes, experts=0):
    """A Llama, or with `experts` a Mixtral. Its weights are a hole in the file: all zeros."""
    width, inner = sizes["hidden_size"], sizes["intermediate_size"]
    keys = width // sizes["num_attention_heads"] * sizes["num_key_value_heads"]
    layer = {"input_layernorm": [width], "post_attention_layernorm": [width]}
    layer |= {f"self_attn.{n}_proj": [keys if n in "kv" else width, width] for n in "qkvo"}
    up, down = [inner, width], [width, inner]
    if experts:
        config = {"model_type": "mixtral", "num_local_experts": experts, "num_experts_per_tok": 2}
        layer["block_sparse_moe.gate"] = [experts, width]
        for expert in range(experts):
            prefix = f"block_sparse_moe.experts.{expert}"
            layer |= {f"{prefix}.w1": up, f"{prefix}.w2": down, f"{prefix}.w3": up}
    else:
        config = {"model_type": "llama"}
        layer |= {"mlp.gate_proj": up, "mlp.up_proj": up, "mlp.down_proj": down}
    table = [sizes["vocab_size"], width]
    shapes = {"model.embed_tokens": table, "model.norm": [width], "lm_head": table}
    for index in range(sizes["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}

    header, size = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        offsets = [size, size := size + 2 * math.prod(shape)]
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config | sizes | {"dtype": "bfloat16"}))
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + size)


def write_text(folder):
    """A tokenizer and documents, where torchtitan's debug configurations look for them."""
    words = ["<s>", "</s>", *(f"w{index}" for index in range(254))]
    vocabulary = {word: index for index, word in enumerate(words)}
    documents = (
        " ".join(words[2 + (start * 31 + step * 7) % 254] for step in range(40 + start % 90))
        for start in range(400)
    )
    files = {
        "tokenizer/tokenizer.json": json.dumps(
            {
                "version": "1.0",
                "added_tokens": [],
                "pre_tokenizer": {"type": "WhitespaceSplit"},
                "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"},
            }
        ),
        "tokenizer/tokenizer_config.json": json.dumps({"bos_token": "<s>", "eos_token": "</s>"}),
        "c4_test/data.json": "\n".join(json.dumps({"text": text}) for text in documents),
    }
    for name, text in files.items():
        path = folder / "tests" / "assets" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
