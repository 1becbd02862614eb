"""What is measured. Building a workload twice gives equal weights and inputs, in separate memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
import transformers
from torch import nn

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

Step = Callable[[], torch.Tensor]
Compile = Callable[[Any], Any]


class Workload(Protocol):
    def step(self, compile: Compile) -> Step:
        """One unit of work, with the result that is checked against eager's."""


@dataclass
class Inference:
    module: nn.Module
    inputs: tuple[torch.Tensor, ...]

    def step(self, compile: Compile) -> Step:
        return torch.no_grad()(functools.partial(compile(self.module), *self.inputs))


@dataclass
class Training:
    """Forward, loss, backward and AdamW, all compiled."""

    model: nn.Module
    inputs: torch.Tensor
    labels: torch.Tensor

    def step(self, compile: Compile) -> Step:
        optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5)
        loss_of = compile(lambda x, labels: F.cross_entropy(self.model(x).logits, labels))
        update = compile(lambda: optimizer.step())

        def train() -> torch.Tensor:
            loss = loss_of(self.inputs, self.labels)
            loss.backward()
            update()
            optimizer.zero_grad()
            return loss.detach()

        return train


@dataclass
class Decoding:
    """One token after a prompt, with a static cache."""

    model: nn.Module
    prompt: torch.Tensor
    capacity: int

    def step(self, compile: Compile) -> Step:
        cache = transformers.StaticCache(self.model.config, max_cache_len=self.capacity)
        with torch.no_grad():
            token = self.model(self.prompt, past_key_values=cache).logits[:, -1:].argmax(-1)
        lengths = [layer.cumulative_length for layer in cache.layers]
        model = compile(self.model)

        @torch.no_grad()
        def decode() -> torch.Tensor:
            logits = model(token, past_key_values=cache).logits
            torch._foreach_sub_(lengths, 1)  # rewind, so that every step does the same work
            return logits

        return decode


class FirstOutput(nn.Module):
    """A transformers model that returns a tensor: its logits or its last hidden state."""

    def __init__(self, model: nn.Module, **keywords: Any) -> None:
        super().__init__()
        self.model, self.keywords = model, keywords

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs, **self.keywords)[0]


class PointwiseChain(nn.Module):
    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        for _ in range(4):
            x = F.gelu(x * y + 0.5) + torch.sigmoid(x) * torch.tanh(y)
            x = (x - x.mean(-1, keepdim=True)) * torch.rsqrt(x.var(-1, keepdim=True) + 1e-5)
            y = torch.softmax(x + y, -1) * 8 + F.silu(y)
        return x + y


class CausalAttention(nn.Module):
    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def tokens(*shape: int) -> torch.Tensor:
    return torch.randint(1000, 20000, shape)


def images(batch: int) -> torch.Tensor:
    return torch.randn(batch, 3, 224, 224)


def language_model(name: str) -> nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def encoder(name: str, batch: int, length: int) -> Inference:
    model = transformers.AutoModel.from_pretrained(name)
    return Inference(FirstOutput(model).eval(), (tokens(batch, length),))


def classifier(name: str, batch: int) -> Inference:
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return Inference(FirstOutput(model).eval(), (images(batch),))


def distilgpt2() -> Inference:
    model = language_model("distilbert/distilgpt2")
    return Inference(FirstOutput(model, use_cache=False).eval(), (tokens(1, 128),))


def mobilenet() -> Inference:
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    model = transformers.MobileNetV2ForImageClassification(config)
    # With their initial statistics, random weights shrink every activation to zero.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(images(2))
    return Inference(FirstOutput(model).eval(), (images(1),))


def minilm_training() -> Training:
    # No dropout: each contender would draw other masks, and the losses could not be checked.
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MINILM, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    return Training(model.train(), tokens(8, 64), torch.randint(2, (8,)))


def resnet18_training() -> Training:
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    return Training(transformers.ResNetForImageClassification(config), images(8), torch.randint(1000, (8,)))


def attention(length: int, heads: int = 8) -> Inference:
    return Inference(CausalAttention(), tuple(torch.randn(1, heads, length, 64) for _ in range(3)))


_BUILDERS: dict[str, Callable[[], Workload]] = {
    "minilm-1x32": lambda: encoder(MINILM, 1, 32),
    "minilm-8x128": lambda: encoder(MINILM, 8, 128),
    "bert-1x128": lambda: encoder("google-bert/bert-base-uncased", 1, 128),
    "distilgpt2-1x128": distilgpt2,
    "smollm2-token": lambda: Decoding(language_model(SMOLLM), tokens(1, 32), capacity=128),
    "vit-1": lambda: classifier("google/vit-base-patch16-224", 1),
    "resnet50-1": lambda: classifier("microsoft/resnet-50", 1),
    "resnet50-8": lambda: classifier("microsoft/resnet-50", 8),
    "mobilenetv2-1": mobilenet,
    "minilm-train": minilm_training,
    "resnet18-train": resnet18_training,
    "pointwise": lambda: Inference(PointwiseChain(), (torch.randn(2048, 1024), torch.randn(2048, 1024))),
    "attention-2048": lambda: attention(2048),
}


def build(name: str, device: str) -> Workload:
    torch.manual_seed(0)
    return moved(_BUILDERS[name](), device)


def moved(workload: Any, device: str) -> Any:
    for field, value in vars(workload).items():
        if isinstance(value, nn.Module | torch.Tensor):
            setattr(workload, field, value.to(device))
        elif isinstance(value, tuple):
            setattr(workload, field, tuple(x.to(device) for x in value))
    return workload
