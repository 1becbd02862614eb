"""The ops that PyTorch picks only on CUDA, and whole models, on a GPU."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_disc
from support import (
    assert_gradients_lowered,
    assert_lowered,
    assert_same,
    compile_whole,
    counting,
    with_gradients,
)
from torch_disc.planning import library

pytestmark = pytest.mark.cuda

KERNELS = {
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, torch.float32),
    "efficient-half": (SDPBackend.EFFICIENT_ATTENTION, torch.float16),
    "flash": (SDPBackend.FLASH_ATTENTION, torch.float16),
    "cudnn": (SDPBackend.CUDNN_ATTENTION, torch.float16),
}
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}


@pytest.fixture(autouse=True)
def no_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")


@pytest.fixture(params=KERNELS)
def kernel(request):
    backend, dtype = KERNELS[request.param]
    with sdpa_kernel(backend):
        yield (
            request.param,
            [torch.randn(2, 40, 4, 64, dtype=dtype, device="cuda").transpose(1, 2) for _ in "qkv"],
        )


def closeness(x):
    return dict.fromkeys(("rtol", "atol"), 1e-4 if x.dtype == torch.float32 else 1e-2)


def causal(*operands):
    return F.scaled_dot_product_attention(*operands, is_causal=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_attention(kernel, dynamic):
    name, operands = kernel
    if name == "flash":
        assert_gradients_lowered(causal, *operands, dynamic=dynamic, **closeness(operands[0]))
        return
    mask = torch.rand(2, 1, 40, 40, device="cuda") > 0.3
    mask[0, 0, 3] = False
    assert_gradients_lowered(
        lambda *xs: F.scaled_dot_product_attention(*xs) + causal(*xs[:3]),
        *operands,
        mask,
        dynamic=dynamic,
        **closeness(operands[0]),
    )


@pytest.mark.parametrize("in_aten", ["", "_backward"], ids=["forward", "backward"])
def test_half_of_attention_in_aten(kernel, in_aten):
    name, operands = kernel
    op = f"aten._scaled_dot_product_{name.partition('-')[0]}_attention{in_aten}"
    with counting() as change:
        got = with_gradients(compile_whole(causal, fallback=True, force_fallback=[op]), *operands)
    assert change.executions == 1 and change.fallback_ops == {op: 1}
    assert_same(got, with_gradients(causal, *operands), **closeness(operands[0]))


def test_large_attention_is_a_library_call(kernel, monkeypatch):
    def function(query, key, value):
        return causal(query * 2, key, value).sin()

    monkeypatch.setattr(library, "FUSED_ATTENTION_SCORES", 1)
    with counting() as change:
        got = with_gradients(compile_whole(function, fallback=True), *kernel[1])
    assert change.library_ops.total() == 2 and not change.fallback_ops
    assert_same(got, with_gradients(function, *kernel[1]), **closeness(got[0]))


def test_attention_with_dropout(kernel):
    query, key, value = kernel[1]
    identity = torch.eye(40, 64).to(value).expand_as(value).contiguous()  # the result shows what was kept
    compiled = compile_whole(lambda *xs: F.scaled_dot_product_attention(*xs, dropout_p=0.25))
    got = with_gradients(compiled, query, key, identity)
    kept = got[0][..., :40] != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.03)
    want = with_gradients(lambda q, k, v: (q @ k.mT / 8).softmax(-1) * kept / 0.75 @ v, query, key, identity)
    assert_same(got, want, **closeness(query))


def test_a_learned_attention_bias():
    operands = [torch.randn(shape, device="cuda") for shape in [*[(2, 4, 13, 16)] * 3, (1, 4, 13, 13)]]
    assert_gradients_lowered(lambda *xs: F.scaled_dot_product_attention(*xs), *operands, rtol=1e-4, atol=1e-4)


def test_products_with_a_wider_result():
    def function(x):
        wide = {"out_dtype": torch.float32}
        return torch.mm(x[0], x[1], **wide), torch.bmm(x, x, **wide)

    x = torch.randn(3, 32, 32, device="cuda").bfloat16()
    assert_lowered(function, x, rtol=1e-4, atol=1e-4)


class First(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)[0]


LAYERS = {
    "batch norm": (lambda: nn.BatchNorm2d(8), (4, 8, 6, 6)),
    "batch norm in eval": (lambda: nn.BatchNorm2d(8).eval(), (4, 8, 6, 6)),
    "instance norm": (lambda: nn.InstanceNorm2d(8, affine=True), (4, 8, 6, 6)),
    "group norm": (lambda: nn.GroupNorm(2, 8), (4, 8, 6, 6)),
    "rms norm": (lambda: nn.RMSNorm(16), (4, 16)),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(16, 8)), (4, 16)),
    "lstm cell": (lambda: First(nn.LSTMCell(16, 8)), (4, 16)),
    "gru cell": (lambda: nn.GRUCell(16, 8), (4, 16)),
    "depthwise": (lambda: nn.Conv2d(8, 8, 3, 2, groups=8), (4, 8, 9, 9)),
    "transposed": (lambda: nn.ConvTranspose2d(8, 4, 3, 2), (4, 8, 6, 6)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    build, shape = LAYERS[name]
    eager, x = build().cuda(), torch.randn(shape, device="cuda")
    ours = copy.deepcopy(eager)
    got = with_gradients(compile_whole(lambda x: ours(x).sin()), x)
    close = {"rtol": 1e-4, "atol": 1e-4}
    assert_same(got, with_gradients(lambda x: eager(x).sin(), x), **close)
    assert_same([p.grad for p in ours.parameters()], [p.grad for p in eager.parameters()], **close)
    assert_same(ours.state_dict(), eager.state_dict())


def small(name):
    """A model with random weights, and a batch with labels."""
    import transformers as hf

    mask = torch.ones(4, 24, dtype=torch.long)
    mask[1, -3:] = 0
    ids, images = torch.randint(3, 100, (4, 24)), torch.randn(4, 3, 32, 32)
    text = {"input_ids": ids, "attention_mask": mask, "labels": ids}
    pictures = {"pixel_values": images, "labels": torch.randint(2, (4,))}
    kind, config, batch = {
        "bert": (hf.AutoModelForMaskedLM, hf.BertConfig(vocab_size=100, **SMALL), text),
        "gpt2": (
            hf.AutoModelForCausalLM,
            hf.GPT2Config(vocab_size=100, n_embd=64, n_layer=2, n_head=4),
            text,
        ),
        "llama": (
            hf.AutoModelForCausalLM,
            hf.LlamaConfig(vocab_size=100, num_key_value_heads=2, **SMALL),
            text,
        ),
        "vit": (
            hf.AutoModelForImageClassification,
            hf.ViTConfig(image_size=32, patch_size=8, **SMALL),
            pictures,
        ),
        "resnet": (
            hf.AutoModelForImageClassification,
            hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]),
            pictures,
        ),
    }[name]
    return kind.from_config(config).cuda(), {key: x.cuda() for key, x in batch.items()}


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["float32", "autocast"])
@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "vit", "resnet"])
def test_a_models_gradients(name, dtype):
    model, batch = small(name)
    model.train(name == "resnet")  # without dropout

    def outcome(forward, dtype):
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            output = forward(**batch)
        gradients = torch.autograd.grad(output.loss, list(model.parameters()))
        return output.logits.float(), torch.cat([gradient.flatten() for gradient in gradients])

    compiled = torch.compile(model, backend="disc", options={"fallback": False})
    for got, eager, exact in zip(
        outcome(compiled, dtype), outcome(model, dtype), outcome(model, None), strict=True
    ):
        assert (got - exact).norm() < 2 * (eager - exact).norm() + 1e-4 * exact.norm()


def test_training_with_dropout_a_scaler_and_a_compiled_optimizer():
    model, batch = small("bert")

    def losses(model, compile):
        optimizer, scaler = torch.optim.AdamW(model.parameters(), 3e-3), torch.amp.GradScaler()
        forward, update = compile(model.train()), compile(lambda: optimizer.step())
        for _ in range(30):
            with torch.autocast("cuda", torch.float16):
                loss = forward(**batch).loss
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            update()
            scaler.update()
            optimizer.zero_grad()
            yield loss.item()

    want = list(losses(copy.deepcopy(model), lambda f: f))
    got = list(losses(model, lambda f: torch.compile(f, backend="disc", options={"fallback": False})))
    assert got == pytest.approx(want, abs=0.15) and got[-1] < got[0] / 2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache):
    model, batch = small("llama")
    settings = {"do_sample": False, "pad_token_id": 0, "min_new_tokens": 6, "max_new_tokens": 6}
    settings.update(cache_implementation=cache, disable_compile=True, input_ids=batch["input_ids"][:1, :9])
    want = model.eval().generate(**settings)
    model.forward = torch.compile(model.forward, backend="disc", options={"fallback": False})
    before = torch_disc.stats().executions
    assert torch.equal(model.generate(**settings), want)
    assert torch_disc.stats().executions >= before + 6
