import html.parser
import json
import logging
import re

import pytest
import torch
from torch import nn

import torch_disc
from support import counting


def function(x):
    y = torch.linalg.eigvals(x.sin()).real.cos()
    torch._dynamo.graph_break()
    return y * 2


FIRST_LINE = function.__code__.co_firstlineno


def stable(report):
    """Without what a warm cache changes."""
    volatile = ("source", "lower_seconds", "compile_seconds", "parts", "layers")
    return json.loads(report.to_json(), object_hook=lambda d: {k: d[k] for k in d if k not in volatile})


def test_it_names_regions_fallbacks_and_breaks_with_their_lines():
    report = torch_disc.explain(function, torch.randn(3, 3))
    text, file = str(report), re.escape(__file__)
    assert text.startswith("function: 2 graphs, 3 regions, 1 fallback, 0 library calls, 1 graph break\n")
    assert re.search(
        rf"fallback +aten\.linalg_eig\w* has no StableHLO lowering\n +{file}:{FIRST_LINE + 1}\n",
        text,
    )
    assert re.search(rf"graph breaks:\n  {file}:{FIRST_LINE + 2}\n.*graph_break", text)
    assert "1 op, xla on cpu" in text and "inputs 36 B, outputs 36 B, temporaries" in text

    data = json.loads(report.to_json())
    first, fallback, _ = data["graphs"][0]["steps"]
    assert (fallback["kind"], fallback["file"], fallback["line"]) == ("fallback", __file__, FIRST_LINE + 1)
    assert first["ops"] == {"aten.sin": 1} and "aten.sin" in first["fx"]
    (executable,) = first["executables"]
    assert "stablehlo.sine" in executable["stablehlo"] and "HloModule" in executable["optimized"]


def test_later_calls_report_the_same_but_for_cache_hits(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_DISC_CACHE_DIR", str(tmp_path))
    x = torch.randn(3, 3)
    with torch._dynamo.config.patch(recompile_limit=2):
        cold, *warm = [torch_disc.explain(function, x) for _ in range(4)]
    assert all(stable(report) == stable(cold) for report in warm)
    assert "with 0 cache hits" in str(cold) and "with 3 cache hits" in str(warm[-1])


def test_the_users_compiled_functions_are_not_disturbed():
    def double(x):
        return x * 2

    def untouched(x):
        return x * 3

    compiled = torch.compile(double, backend="disc")
    compiled(torch.ones(8))
    for size in (6, 7):
        assert len(torch_disc.explain(compiled, torch.ones(size)).regions) == 1
        torch_disc.explain(untouched, torch.ones(size))
    with torch.compiler.set_stance("fail_on_recompile"), counting() as change:
        compiled(torch.ones(8))
    torch.compile(untouched, backend="disc")(torch.ones(9))
    assert change.executions == 1
    assert (
        torch_disc.explain(untouched, torch.ones(9)).regions[0].executables[0].source == "memory"
    )  # still static
    assert not torch._dynamo.symbolic_convert.graph_break_log.isEnabledFor(logging.DEBUG)


def test_a_frame_that_dynamo_has_given_up_on_is_explained(capfd):
    def loop(x):
        for _ in range(2):
            x = x + 1
            torch._dynamo.graph_break()
        return x

    torch.compile(loop, backend="disc")(torch.ones(2))
    report = torch_disc.explain(loop, torch.ones(2))
    assert {entry.where for entry in report.graph_breaks} == {
        f"{__file__}:{loop.__code__.co_firstlineno + 3}"
    }
    assert "everything ran in PyTorch" in str(report)
    assert "Graph break" not in capfd.readouterr().err


def test_the_backward_is_compiled_but_not_run():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    report = torch_disc.explain(model, input=torch.randn(2, 4))
    assert [graph.role for graph in report.graphs] == ["forward", "backward"]
    assert all(region.executables for region in report.regions)
    assert model[0].weight.grad is None


class Squash(nn.Module):
    def forward(self, x):
        return x.sigmoid().tanh()


@pytest.mark.parametrize("how", ["function", "module", "in place"])
def test_a_compiled_model_keeps_its_options(how):
    settings = {
        "backend": "disc",
        "dynamic": True,
        "options": {"force_fallback": ["aten.tanh"], "fallback": False},
    }
    model = Squash()
    if how == "in place":
        model.compile(**settings)
    else:
        model = torch.compile(model if how == "module" else lambda x: x.sigmoid().tanh(), **settings)
    report = torch_disc.explain(model, torch.randn(7))
    assert [(entry.op, entry.reason) for entry in report.fallbacks] == [
        ("aten.tanh", "is listed in the option force_fallback")
    ]
    assert report.regions[0].executables[0].tier == "bucket"


def test_a_library_call_is_told_from_a_fallback():
    report = torch_disc.explain(lambda x: (x + 1).sort(), torch.randn(1 << 20))
    (call,) = report.library_calls
    assert (call.op, call.file, report.fallbacks) == ("aten.sort", __file__, [])
    assert "library    aten.sort is faster in ATen" in str(report)


def test_a_strict_model_is_explained_with_the_plan_that_it_runs():
    compiled = torch.compile(lambda x: (x + 1).sort(), backend="disc", options={"fallback": False})
    report = torch_disc.explain(compiled, torch.randn(1 << 20))
    assert not report.library_calls and "aten.sort" in report.regions[0].ops


def test_each_fusion_is_timed_and_traced_to_the_lines_of_today():
    source = "def f(x, total):\n    y = (x + 1).sin()\n    total.add_(1)\n    return y.sort().values"
    total = torch.zeros(2**19)
    for file, skipped in (("first.py", 0), ("moved.py", 10)):  # the second comes from the cache
        exec(compile("\n" * skipped + source, file, "exec"), namespace := {})
        report = torch_disc.explain(namespace["f"], torch.randn(64, 64), total)
        (executable,) = report.regions[0].executables
        found = {(op.op, op.file, op.line - skipped) for part in executable.parts for op in part.ops}
        assert {("aten.sin", file, 2), ("aten.sort", file, 4)} <= found
        assert all(part.seconds > 0 for part in executable.parts)
        assert re.search(
            rf"time +[\d.]+ ms, \d+%: 1 fusion of aten.sort, at {file}:{skipped + 4}", str(report)
        )
    assert executable.source == "memory" and total.eq(2).all()


def test_it_names_the_ops_that_got_a_kernel():
    def f(x):
        return (x @ x).relu().topk(2).values

    for kernels in (True, False):
        compiled = torch.compile(f, backend="disc", options={"kernels": kernels})
        report = torch_disc.explain(compiled, torch.randn(128, 128))
        (executable,) = report.regions[0].executables
        timed = {op.op for part in executable.parts if part.kind == "kernel" for op in part.ops}
        assert ("aten.mm" in timed) == bool(timed) == kernels and timed <= executable.kernels.keys()
        assert ("aten.mm" in executable.kernels) == ("kernels  aten.mm" in str(report)) == kernels


@torch.no_grad()
def test_ops_with_no_line_of_the_users_are_named_too():
    report = torch_disc.explain(nn.Sequential(nn.Linear(256, 256), nn.Tanh()), torch.randn(64, 256))
    [executable] = report.regions[0].executables
    assert {"aten.addmm", "aten.tanh"} <= {op.op for part in executable.parts for op in part.ops}
    assert "None" not in str(report)


def test_errors_reach_the_caller():
    with pytest.raises(torch_disc.ConfigurationError, match="not a Tensor"):
        torch_disc.explain(torch.ones(2))
    with pytest.raises(IndexError):
        torch_disc.explain(lambda x, i: x[i], torch.ones(2), torch.tensor([2]))


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_escapes_the_users_text(tmp_path):
    file = "<img src=x onerror='a'>&amp;\x1b[2J.py"
    namespace = {"torch": torch}
    exec(compile("def f(x):\n return torch.linalg.eigvals(x + 1)", file, "exec"), namespace)
    namespace["f"].__name__ = '"></title><script>alert(1)</script>'
    report = torch_disc.explain(namespace["f"], torch.randn(2, 2))
    report.save_html(tmp_path / "page.html")

    page = Page((tmp_path / "page.html").read_text())
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert all(name != "src" and not name.startswith("on") for name, _ in page.attributes)
    links = {value for name, value in page.attributes if name == "href"}
    assert links and links == {f"#{value}" for name, value in page.attributes if name == "id"}
    for expected in (f"{file}:2", "<script>alert(1)", "aten.add", "stablehlo.add", "HloModule"):
        assert expected in page.text
    assert "\x1b" not in str(report)
