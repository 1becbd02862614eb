"""The statements that programs are made of.

{x} and {y} are earlier values, {d} and {e} axes, {to} the subscript that leads to axis d, {k} a small number,
{j} a positive one, and {t} a dtype. `s` and `n` are Python numbers. `generator.Operands` makes the rest.
"""

from typing import NamedTuple


class Family(NamedTuple):
    templates: list[str]
    writes: bool = False
    rounds: bool = False  # even on exact operands
    jumps: bool = False  # so it takes exact operands alone, which no rounding can push over an edge
    kinks: bool = False  # its gradient jumps


FAMILIES = {
    "views": Family([
        "{x}.transpose({d}, {e})", "{x}[..., {k}:]", "{x}[:{k}]", "{x}[{to}::2]", "{x}.select({d}, {k})",
        "{x}.unsqueeze({d})", "{x}.squeeze()", "{x}.reshape(-1)", "{x}.flatten({d})", "{x}.diagonal({k})",
        "{x}.expand(2, *{x}.shape)", "{x}.chunk(2, {d})[-1]", "{x}.unfold({d}, 2, 2)", "{x}.contiguous()",
        "{x}.detach()", "{x}.view_as({y})", "{x}.movedim({d}, {e})", "{x}.unflatten({d}, (2, -1))",
        "{x}[{to}n:]",
    ]),
    "moves": Family([
        "{x}.clone()", "{x}.unsqueeze(0).clone()", "{x}.flatten().clone()", "torch.cat([{x}, {y}], {d})",
        "{x}.flip({d})", "{x}.roll({k}, {d})", "{x}.roll(n, {d})", "{x}.tril({k})", "{x}[{to}{index}]",
        "{x}.index_select({d}, {index})", "{x}.gather({d}, {spots})", "{x}.repeat_interleave(2, {d})",
        "F.embedding({tokens}, {x}.flatten(0, -2))", "torch.cat([-{x}[..., {j}:], {x}[..., :{j}]], -1)",
        "F.pad({x}, ({k}, 1))", "torch.stack([{x}, {y}], {d})", "torch.ones_like({x})",
    ]),
    "arithmetic": Family([
        "{x} + {y}", "{x} * {y}", "{x} - {k}", "{x} * 0.5", "-{x}", "{x} * {partner}", "{x} + {partner}",
        "{x} - {partner}", "{x}.square()", "{x} * n", "{x} * 2",
    ]),
    "numbers": Family([
        "{x} * (1 - s)", "{x} / s", "{x} * min(s, 0.5)", "{x} + math.sqrt(s)", "{x} * (1 / s)", "{x} / n",
        "{x} * {x}.shape[{d}] ** -0.5", "torch.add({x}, {y}, alpha=s)", "{x} * (s * n) - s",
    ], rounds=True),
    "functions": Family([
        "{x}.sin()", "{x}.tanh()", "{x}.sigmoid()", "({x} / 16).tanh().exp()", "({x} * {x} + 1).log()",
        "({x} * {x} + 1).rsqrt()", "{x}.erf()", "F.gelu({x})", "F.silu({x})", "{x} / ({y} * {y} + 1)",
    ], rounds=True),
    "kinks": Family([
        "{x}.abs()", "{x}.relu()", "{x}.maximum({y})", "{x}.clamp(min={k})", "{x}.amax({d}, keepdim=True)",
        "{x}.amin(({d}, {e}))", "F.max_pool2d({x}, {j})", "{x}.topk({j}, {d})[0].detach()",
        "F.max_pool2d({x}, 3, {j}, 1, ceil_mode={k} > 0)",
    ], kinks=True),
    "jumps": Family([
        "{x} // 2", "{x} % 3", "{x} > {y}", "torch.where({x} > 0, {x}, {y})", "{x}.argmin({d})",
        "{x}.max({d})[0]", "{x}.sort(dim={d}, stable=True)[1]", "{x}.to({t})", "{x}.cummax({d})[1]",
        "{x}.any({d})", "{x}.median({d})[0].detach()", "{x}.sort(dim={d}, descending=True, stable=True)[0]",
    ], jumps=True),
    "sums": Family([
        "{x}.sum({d})", "{x}.sum(({d}, {e}), keepdim=True)", "{x}.sum()", "({x} * {partner}).sum({d})",
        "{x}.square().sum({d})", "{x}.cumsum({d})", "{x}.index_add({d}, {index}, {x}[{to}{index}])",
        "{x}.scatter_add({d}, {spots}, {x})", "{x}.flatten(0, -2).sum(0)", "{x}.sum((0, {d}, -1))",
        "{x}.scatter_add({d}, {rows}, {x})",
    ]),
    "norms": Family([
        "{x}.mean({d})", "{x}.var({d}, correction=0)", "{x}.softmax({d})", "{x}.log_softmax({d})",
        "{x}.logsumexp({d})", "F.layer_norm({x}, {x}.shape[-1:], {row}, {row}, 0.1)",
        "F.rms_norm({x}, {x}.shape[-1:], {row}, 0.1)", "F.avg_pool2d({x}, {j})",
        "F.batch_norm({x}, None, None, training=True, eps=0.1)",
    ], rounds=True),
    "products": Family([
        "{x} @ {y}.mT", "{x} @ {matrix}", "{weight} @ {x}.mT", "{x} @ {row}", "{x} @ {keys}.mT",
        "{x}.flatten(0, -2).T @ {x}.flatten(0, -2)", "torch.addmm({bias}, {x}, {matrix}, beta=n, alpha=0.5)",
        "F.linear({x}, {weight})", "F.linear({x}, {weight}, {bias})", "F.linear({x}, {square}, {row}) + {x}",
        "F.conv1d({x}, {taps}, {bias}, stride={j})", "F.conv2d({x}, {taps}, {bias}, stride={j} + 1)",
        "F.conv2d({x}, {depthwise}, padding=1, groups={x}.shape[1])",
    ]),
    "windows": Family([
        "F.conv2d({x}, {taps}, padding={j}, dilation=2)",
        "F.conv2d({x}, {taps}, stride=(1, 2), padding=(0, {j}))",
        "F.conv2d({x}, {depthwise}, {channel}, {j}, 1, groups={x}.shape[1]) * {channel}[:, None, None]",
        "F.conv2d({x}, {grouped}, None, {j}, 1, groups={x}.shape[1] // 4)",
        "F.conv_transpose2d({x}, {spread}, {bias}, 2, 1, 1)", "F.conv_transpose1d({x}, {spread}, stride={j})",
        "F.conv3d({x}, {taps}, padding=1, stride={j})", "F.interpolate({x}, scale_factor=2)",
        "F.pixel_shuffle({x}, 2)", "F.pad({x}, (1, {j}, 2, 0), 'reflect')",
        "{x}.contiguous(memory_format=torch.channels_last)",
    ]),
    "image layers": Family([  # Winograd's transforms divide by 6 and 24
        "F.conv2d({x}, {taps}, padding=1)", "F.conv2d({x}, {taps}, {bias})",
        "F.silu(F.conv2d({x}, {taps}, {bias}, padding='same'))",
        "F.conv_transpose2d({x}, {spread}, padding=1)",
        # Eager's backward reads these vectors as if they were dense.
        "F.batch_norm({x}, {channel}.detach() * 1, {channel}.detach().abs(), {channel} * 1, {channel},"
        " eps=0.1)",
        "F.group_norm({x}, 4, {channel}, {channel}, 0.1)", "F.adaptive_avg_pool2d({x}, {j})",
        "F.avg_pool2d({x}, 3, 2, 1, count_include_pad=False)",
        "F.interpolate({x}, scale_factor=2, mode='bilinear')",
        "F.interpolate({x}, scale_factor=1.5, mode='bicubic', align_corners={j} > 1)",
    ], rounds=True),
    "layers": Family([
        "F.gelu(F.linear({x}, {weight}, {bias}))",
        "F.silu(F.linear({x}, {square})) * F.linear({x}, {square})",
        "F.scaled_dot_product_attention({x}, {keys}, {keys})",
        "F.scaled_dot_product_attention({x}, {keys}, {keys}, is_causal=True)",
        "F.scaled_dot_product_attention({x}, {keys}, {keys}, attn_mask={scores})",
        "F.scaled_dot_product_attention({x}, {keys}, {keys}, attn_mask={scores} > -1)",
        "F.scaled_dot_product_attention({x}, {x}, {x}, is_causal=True, scale=s / 4)",
        "F.scaled_dot_product_attention({x}, {keys}[:, :1], {keys}[:, :1], enable_gqa=True)",
        "({x} @ {keys}.mT / 8).softmax(-1) @ {keys}",
        "F.cross_entropy({x}.flatten(0, -2), {labels}, ignore_index=1, label_smoothing={j} // 3 / 8)",
    ], rounds=True),
    "writes": Family([
        "{x}.add_({y})", "{x}.mul_({k})", "{x}.copy_({y})", "{x}.fill_({k})", "{x}.zero_()", "{x}.neg_()",
        "{x}.index_fill_({d}, {index}, 2)", "{x}.triu_()", "{x}.cumsum_({d})",
        "{x}.index_put_(({index},), {x}.new_ones(()), accumulate=True)",
        "{x}.index_add_({d}, {index}, {x}.index_select({d}, {index}))",
    ], writes=True),
    "updates": Family([
        "{x}.lerp_({y}, s)", "{x}.mul_(1 - s).addcmul_({y}, {y}, value=s)",
        "{x}.addcdiv_({y}, {y} * {y} + 1)", "torch._foreach_add_([{x}], [{y}], alpha=-s)",
    ], writes=True, rounds=True),
    "masked writes": Family(["{x}.clamp_(max={k})", "{x}.masked_fill_({y} > 0, 1)"], writes=True, jumps=True),
    "shifts": Family([
        "{x}[{to}{j}:] = {x}[{to}:-{j}].clone()", "{x}[{to}:-{j}] = {x}[{to}{j}:].clone()",
        "{x}[{to}{j}:] += {x}[{to}:-{j}] * 2", "{x}[{to}n:] = {x}[{to}:-n].clone()",
        "{x}[{to}{k}] = {x}[{to}{k}].flip(-1)", "{x}[{to}:{j}] = {x}[{to}-{j}:].flip({e})",
        "{x}[{to}1::2] = {x}[{to}:-1:2].clone()",
    ], writes=True),
}  # fmt: skip

# A theme draws these families more often than the rest.
THEMES = {
    "small": ["views", "writes", "masked writes", "shifts", "moves", "arithmetic", "jumps"],
    "high rank": ["sums", "arithmetic", "views", "norms", "shifts"],
    "long axis": ["sums", "products", "norms", "kinks", "shifts", "arithmetic"],
    "sequences": ["products", "layers", "norms", "functions"],
    "images": ["products", "windows", "windows", "image layers", "norms", "kinks", "arithmetic"],
    "large": ["sums", "arithmetic", "functions", "moves", "views", "updates", "shifts", "norms", "kinks"],
}

CUTS = (
    "aten.add", "aten.mul", "aten.neg", "aten.clamp", "aten.where", "aten.copy", "aten.clone", "aten.cumsum",
    "aten.flip", "aten.slice_scatter", "aten.index_put", "aten.triu",
)  # fmt: skip
