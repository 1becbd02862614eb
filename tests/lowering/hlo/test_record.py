"""What a region reads from outside counts as an operand."""

import torch
from kernel_support import needs_kernels, program_of

pytestmark = needs_kernels


def test_an_input_that_a_branch_reads_is_not_written_over():
    def step(w, flag):
        return w + 1, torch.cond(flag, lambda w: w * 2, lambda w: w * 3, (w,))

    assert not program_of(step, torch.randn(100), torch.tensor(True), overwrites=1).written_by_kernels
