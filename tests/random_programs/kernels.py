"""Which generated kernels a call ran."""

import contextlib
import re
from unittest import mock

from random_programs.program import FILE, FIRST_LINE
from torch_disc.execution.region import Region
from torch_disc.kernel_ir.accesses import Access
from torch_disc.kernel_ir.expressions import Apply
from torch_disc.kernel_ir.graph import from_spec, parts_of
from torch_disc.kernel_ir.stages import Arithmetic, Gemm
from torch_disc.runtime.kernels.stages.table import WRITERS

# One stage serves all of these, each with code of its own.
PRODUCTS = ("gemv", "pack_a", "pack_b", "convolution", "bfloat16", "int8", "int8 weight", "int4 weight")
KINDS = sorted([*{stage.__name__ for stage in WRITERS} - {"Gemm"}, *(f"Gemm ({form})" for form in PRODUCTS)])


@contextlib.contextmanager
def watching():
    """A list that gets the lowered program of each region that runs meanwhile."""
    ran, latest, launch, call = [], {}, Region.launch, Region.__call__

    def noting_launch(region, loaded, inputs):
        latest[region] = loaded.build.program
        return launch(region, loaded, inputs)

    def noting_call(region, *inputs):
        # After its first launch, a static region calls the same code directly.
        results = call(region, *inputs)
        ran.extend([latest[region]] if region in latest else [])
        return results

    with mock.patch.multiple(Region, launch=noting_launch, __call__=noting_call):
        yield ran


def kinds_in(programs):
    return {kind for program in programs for spec in program.kernels for kind in kinds_of(spec)}


def kinds_of(spec):
    return [kind for each in from_spec(spec).stages for kind in _kinds_of_stage(each.stage, each.schedule)]


def _kinds_of_stage(stage, schedule):
    if not isinstance(stage, Gemm):
        return [type(stage).__name__]
    is_int8 = stage.arithmetic is Arithmetic.INT8
    is_int4 = any(term.op == "int4" for term in parts_of(stage.weights, Apply))
    forms = {
        "convolution" if stage.window else schedule.form: schedule.form != "matrix_unit" or stage.window,
        "bfloat16": stage.arithmetic is Arithmetic.BFLOAT16,
        "int8": is_int8,
        "int8 weight": not is_int8 and any(x.dtype == "int8" for x in parts_of(stage.weights, Access)),
        "int4 weight": is_int4,
    }
    return [f"Gemm ({form})" for form, applies in forms.items() if applies]


def winograd_results(programs):
    """The statement's number, and the part of its convolution, for each that a Winograd kernel made."""
    found = set()
    for program in programs:
        text = program.stablehlo
        locations = dict(re.findall(r"^(#loc\d+) = loc\((.*)\)$", text, re.MULTILINE))
        for spec in program.kernels:
            # Only a call's first op is known here, so one that is fused further on gets no allowance.
            kind = spec.kind.removeprefix("WinogradTransform+").split("+")[0]
            if kind not in ("WinogradGemm", "WinogradGradient"):
                continue
            for location in re.findall(rf"@{spec.name}\(.* loc\((#loc\d+)\)$", text, re.MULTILINE):
                anchor = re.match(r"fused\[(#loc\d+)", locations[location])[1]
                op, source = re.fullmatch(r'"(.*)#\d+"\((#loc\d+)\)', locations[anchor]).groups()
                line = int(re.fullmatch(rf'"{FILE}":(\d+):0', locations[source])[1])
                gradient = "weight's gradient" if kind == "WinogradGradient" else "input's gradient"
                found.add((line - FIRST_LINE, gradient if op.endswith("backward") else "result"))
    return found
