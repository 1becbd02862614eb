"""What a compiler declares about itself, in its `Capabilities`. Each member equals its name in lower case."""

import enum


class Trait(enum.StrEnum):
    """A measured fact that chooses among equivalent forms, or a way in which eager behaves on the device."""

    # It calls our own kernels for the host's processor.
    GENERATED_KERNELS = enum.auto()
    # Its fast kernels read row-major operands, so rules choose the order in memory.
    ROW_MAJOR_KERNELS = enum.auto()
    # It repeats a cheap op in each of its readers, so a shared result is stored.
    DUPLICATES_PRODUCERS = enum.auto()
    # It computes a result as late as it can, which holds a backward's gradients at once.
    DEFERS_RESULTS = enum.auto()
    # It fuses a producer into a reduction only if no reduced axis is longer than 32.
    FUSES_SHORT_REDUCTIONS = enum.auto()
    # It multiplies bfloat16 matrices without a widened copy.
    BFLOAT16_DOT = enum.auto()
    # It multiplies every half type as it is, and accumulates in float32.
    HALF_PRODUCTS = enum.auto()
    # Its products are slow on many short sums, and on a few long ones.
    SLOW_THIN_PRODUCTS = enum.auto()
    # With open sizes, it takes only matrices and stacks of them.
    MATRIX_DOTS = enum.auto()
    # Matrix products beat its own convolution.
    CONVOLUTION_BY_PRODUCTS = enum.auto()
    # Winograd's transforms beat direct 3x3 convolution on many channels.
    WINOGRAD = enum.auto()
    # An iteration of a loop costs little.
    CHEAP_LOOPS = enum.auto()
    # A block of attention need not fit a cache, but must fill the device.
    LARGE_ATTENTION_BLOCKS = enum.auto()
    # ATen's fused attention is faster on many scores.
    FUSED_ATTENTION_KERNELS = enum.auto()
    # It calls cuDNN's fused attention.
    CUDNN_ATTENTION = enum.auto()
    # It hands cuDNN a convolution that is written in the standard way, and keeps images channels-last.
    CUDNN_CONVOLUTIONS = enum.auto()
    # It makes one kernel of a row's reductions and what reads them, unless a barrier parts them.
    FUSES_NORMS = enum.auto()
    # The host waits for the device in each iteration of a loop.
    HOST_LOOPS = enum.auto()
    # ATen sorts a large tensor faster.
    SLOW_SORT = enum.auto()
    # It indexes, scans and factorizes one element at a time, so ATen is faster on a large tensor.
    SCALAR_KERNELS = enum.auto()
    # It calls the C library for each sine, arctangent or float64 logarithm, while a polynomial is vectorized.
    SCALAR_TRIGONOMETRY = enum.auto()
    # It converts bfloat16 to float32 even to move it.
    WIDENS_BFLOAT16 = enum.auto()
    # It writes a result over an input that is donated to it.
    OVERWRITES_INPUTS = enum.auto()
    # ATen's casts from float to integer overflow as x86's do.
    X86_CASTS = enum.auto()
    # ATen asserts on the device that an index is in range, and the host does not wait.
    DEVICE_ASSERTS = enum.auto()
    # The user asks for results that repeat bit for bit.
    DETERMINISTIC = enum.auto()
    # The user allows TF32 in matrix products.
    TF32_MATMUL = enum.auto()
    # The user allows TF32 in convolutions.
    TF32_CONVOLUTION = enum.auto()
    # The user allows bfloat16 factors in float32 matrix products, and its kernels are faster with them.
    BFLOAT16_MATMUL = enum.auto()
    # The same in convolutions.
    BFLOAT16_CONVOLUTION = enum.auto()


class Defect(enum.StrEnum):
    """A wrong result of some releases of a compiler, which rules work around."""

    # XLA:CPU with YNNPACK's reductions, jaxlib 0.10 to 0.12: a large maximum or minimum skips NaN.
    EXTREMES_SKIP_NAN = enum.auto()
    # XLA:CPU, openxla/xla#49176: it writes a slice in place while the update still reads the old elements.
    UPDATES_WHILE_READING = enum.auto()


class Feature(enum.StrEnum):
    """What a compiler may lack. An op that needs it falls back, unless `lowering.hlo` has another way."""

    FFT = enum.auto()
    CHOLESKY = enum.auto()
    TRIANGULAR_SOLVE = enum.auto()
    SORT = enum.auto()
    # `optimization_barrier`.
    BARRIER = enum.auto()
    # A gather from an operand with open sizes.
    DYNAMIC_GATHER = enum.auto()
    # Clamping or dropping an index that is out of range.
    INDEX_BOUNDS = enum.auto()
    # Elementary functions that are right for every argument.
    FULL_RANGE_MATH = enum.auto()
