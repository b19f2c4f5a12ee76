"""The substitutes compute what the papers of their packages define."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from shardlens.libraries.substitutes import attention, flash_attn, optimizers, varlen


def plain_attention(q, k, v, left, right, softcap, slopes):
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = (q.transpose(1, 2) @ k.permute(0, 2, 3, 1)) / q.shape[-1] ** 0.5
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    bias = torch.zeros(scores.shape[1:])
    for row, column in itertools.product(range(q.shape[1]), range(k.shape[1])):
        distance = column - (row + k.shape[1] - q.shape[1])
        is_hidden = 0 <= right < distance or 0 <= left < -distance
        bias[:, row, column] = -torch.inf if is_hidden else -slopes * abs(distance)
    return ((scores + bias).softmax(-1) @ v.transpose(1, 2)).transpose(1, 2)


def with_gradients(result, inputs):
    return result, torch.autograd.grad(result, inputs, torch.ones_like(result).cumsum(1))


@pytest.mark.parametrize("keys", [5, 7])
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (2, 1)])
@pytest.mark.parametrize(("softcap", "slope"), [(0.0, 0), (1.5, 0.3)])
def test_attention_and_its_gradients(keys, window, softcap, slope):
    torch.manual_seed(0)
    shapes = [(2, 5, 4, 8), (2, keys, 2, 8), (2, keys, 2, 8)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    slopes = slope * torch.arange(4.0)
    found = attention.attend(
        *inputs, window=window, softcap=softcap, slopes=slopes if slope else None
    )
    expected = plain_attention(*inputs, *window, softcap, slopes)
    torch.testing.assert_close(
        with_gradients(found, inputs), with_gradients(expected, inputs), atol=1e-4, rtol=1e-4
    )


def test_packed_sequences_do_not_see_each_other():
    torch.manual_seed(0)
    x = torch.randn(1, 9, 2, 8, requires_grad=True)
    starts = torch.tensor([0, 4, 9], dtype=torch.int32)
    found = attention.attend(x, x, x, causal=True, starts=(starts, starts))
    pieces = [attention.attend(p, p, p, causal=True) for p in x.split([4, 5], 1)]
    expected = with_gradients(torch.cat(pieces, 1), x)
    torch.testing.assert_close(with_gradients(found, x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding_turns_pairs(interleaved):
    torch.manual_seed(0)
    x, angles = torch.randn(1, 5, 2, 12), torch.randn(9, 4)
    first, second = (range(0, 8, 2), range(1, 8, 2)) if interleaved else (range(4), range(4, 8))
    turned = torch.complex(x[..., first], x[..., second]) * (1j * angles[2:7, None]).exp()
    expected = x.clone()
    expected[..., first], expected[..., second] = turned.real, turned.imag
    options = (angles.cos(), angles.sin(), interleaved, False, 2)
    torch.testing.assert_close(flash_attn.apply_rotary_emb(x, *options), expected)
    packed = flash_attn.apply_rotary_emb(x[0].repeat(2, 1, 1), *options, torch.tensor([0, 5, 10]))
    torch.testing.assert_close(packed, expected[0].repeat(2, 1, 1))


def test_a_norm_adds_its_residual_first():
    x, residual, weight = torch.randn(3, 8), torch.randn(3, 8), torch.randn(8)
    found = flash_attn.rms_norm_fn(x, weight, None, residual, prenorm=True)
    torch.testing.assert_close(found, (F.rms_norm(x + residual, [8], weight, 1e-6), x + residual))


@pytest.mark.parametrize("decoupled", [False, True])
def test_fused_adam_equals_torchs(decoupled):
    ours, theirs = (torch.arange(4.0).requires_grad_() for _ in range(2))
    options = {"lr": 0.1, "weight_decay": 0.2}
    fused = optimizers.FusedAdam([ours], adam_w_mode=decoupled, **options)
    plain = (torch.optim.AdamW if decoupled else torch.optim.Adam)([theirs], **options)
    for _, (weight, optimizer) in itertools.product(range(3), [(ours, fused), (theirs, plain)]):
        weight.sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(ours, theirs)


def test_torchs_attention_of_variable_lengths_keeps_sequences_apart():
    q, k, v = (torch.randn(7, 2, 8, dtype=torch.float64) for _ in range(3))
    starts = torch.tensor([0, 3, 7], dtype=torch.int32)
    out, sums, *_ = varlen._forward(q, k, v, starts, starts, 4, 4, 0.0, True, False)
    operands = (torch.ones_like(out), q, k, v, out, sums, starts, starts, 4, 4, 0.0, True)
    gradients = varlen._backward(*operands)

    inputs = [each.requires_grad_() for each in (q, k, v)]
    pieces = zip(*(each[None].split([3, 4], 1) for each in inputs), strict=True)
    expected = torch.cat([plain_attention(*piece, -1, 0, 0, 0) for piece in pieces], 1)[0]
    wanted = (expected, *torch.autograd.grad(expected.sum(), inputs))
    torch.testing.assert_close((out, *gradients), wanted, atol=1e-5, rtol=1e-5)
