"""Training on one GPU with the settings of the published runs in ../measurements/one_gpu.csv.

python one_gpu.py --model llama_1b --batch 4 --size 2048 --precision HP --recompute yes
"""

import argparse
import functools

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

TEXT = {
    "llama_1b": hf.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        tie_word_embeddings=True,
    ),
    "gemma_2b": hf.GemmaConfig(
        vocab_size=256000,
        hidden_size=2048,
        intermediate_size=16384,
        num_hidden_layers=18,
        num_attention_heads=8,
        num_key_value_heads=1,
        head_dim=256,
    ),
    "gpt2_large": hf.GPT2Config(n_embd=1280, n_layer=36, n_head=20),
    "t5_large": hf.T5Config(
        d_model=1024, d_ff=4096, num_layers=24, num_heads=16, decoder_start_token_id=0
    ),
}
IMAGE = {"vit_huge": "vit_huge_patch14_clip_224", "convnext_huge": "convnextv2_huge"}
CLASSES = 1000
RECOMPUTED = {
    "llama_1b": ("LlamaMLP", "LlamaRMSNorm"),
    "gemma_2b": ("GemmaMLP", "GemmaRMSNorm"),
    "gpt2_large": ("GPT2Block",),
    "t5_large": ("T5LayerFF", "T5LayerNorm"),
    "vit_huge": ("Block",),
    "convnext_huge": ("GlobalResponseNormMlp",),
}
FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


def build(name: str) -> nn.Module:
    if name in IMAGE:
        import timm  # The text models run without it.

        return timm.create_model(IMAGE[name], num_classes=CLASSES)
    family = hf.AutoModelForSeq2SeqLM if name == "t5_large" else hf.AutoModelForCausalLM
    return family.from_config(TEXT[name])


def recompute(model: nn.Module, classes: tuple[str, ...]) -> None:
    for part in model.modules():
        if type(part).__name__ in classes:
            part.forward = functools.partial(
                checkpoint, part.forward, use_reentrant=False, preserve_rng_state=False
            )


def random_batch(name: str, batch: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    with torch.device("cuda"):
        if name in IMAGE:
            return torch.randn(batch, 3, size, size), torch.randint(CLASSES, (batch,))
        vocab = TEXT[name].vocab_size
        return torch.randint(vocab, (batch, size)), torch.randint(vocab, (batch, size))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", choices=RECOMPUTED, default="llama_1b")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--size", type=int, default=1024, help="sequence length or image side")
    parser.add_argument(
        "--precision",
        choices=["FP", "MP", "HP"],
        default="MP",
        help="FP: float32; MP: float32 under float16 autocast; HP: float16 throughout",
    )
    parser.add_argument("--recompute", choices=["yes", "no"], default="no")
    args = parser.parse_args()

    dtype = torch.float16 if args.precision == "HP" else torch.float32
    torch.set_default_dtype(dtype)
    with torch.device("cuda"):
        model = build(args.model).to(dtype).train()
    if args.recompute == "yes":
        recompute(model, RECOMPUTED[args.model])
    decay = 1e-4 if args.model in TEXT else 0.0
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, weight_decay=decay)

    for _ in range(5):
        optimizer.zero_grad()
        inputs, labels = random_batch(args.model, args.batch, args.size)
        with sdpa_kernel(FUSED):
            with torch.autocast("cuda", torch.float16, enabled=args.precision == "MP"):
                if args.model in TEXT:
                    loss = model(input_ids=inputs, labels=labels).loss
                else:
                    loss = F.cross_entropy(model(inputs), labels)
            loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
