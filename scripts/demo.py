"""Compiles a small transformer, checks it against eager PyTorch, and times both."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional as F

import torch_disc

VOCABULARY, WIDTH, HEADS, LAYERS, LENGTH = 1000, 256, 4, 4, 32


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def seconds(
    function: Callable[[torch.Tensor], torch.Tensor], tokens: torch.Tensor, calls: int
) -> list[float]:
    time.sleep(0.05)  # the other contender's idle threads spin for a while
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        function(tokens)
        times.append(time.perf_counter() - start)
    return times


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    blocks = [Block() for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY)).eval()
    tokens = torch.randint(VOCABULARY, (1, LENGTH))
    compiled = torch.compile(model, backend="disc", options={"fallback": False})

    print(f"Compiling a {LAYERS}-layer transformer ...")
    (first,) = seconds(compiled, tokens, 1)
    cache = "miss (run the demo again for a hit)" if torch_disc.stats().compiles else "hit"
    print(f"First result after {first:.1f} s. Cache: {cache}")

    got, want = compiled(tokens), model(tokens)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    print(f"Matches eager: the largest difference is {(got - want).abs().max():.1e}")

    eager_times, disc_times = [], []
    for _ in range(5):
        eager_times += seconds(model, tokens, 20)
        disc_times += seconds(compiled, tokens, 20)
    eager, disc = statistics.median(eager_times), statistics.median(disc_times)
    print(f"eager {eager * 1e3:.2f} ms, disc {disc * 1e3:.2f} ms: speed-up {eager / disc:.2f}x")


if __name__ == "__main__":
    main()
