"""What a user can change about each kind of boundary between kernels."""

from loopfuse.compiler.graph import CallKind
from loopfuse.compiler.refusal import Reason

FOR_REFUSALS = {
    Reason.CYCLE: "Other work needs the first's result. Look at that work's own boundary.",
    Reason.SHAPES: "A value that is broadcast or sliced is computed once, which is usually best.",
    Reason.REDUCTION_AXES: "Reduce over the same dimensions in both, if the algorithm allows it.",
    Reason.OTHER_ELEMENT: "Apply the slice, shift or flip to the input instead.",
    Reason.UNFINISHED: "Nothing: the whole sum is needed first.",
    Reason.OVERWRITE: "Return a new tensor instead of writing into the input.",
    Reason.FAULT: "Return a new tensor instead of writing into the input.",
    Reason.SCATTER: "Where the indices allow it, write it as a gather or with torch.where.",
    Reason.SIZE: "Nothing: one more pass over memory is small beside this much arithmetic.",
    Reason.BAG: "Nothing: the bags are pooled once, which is cheaper.",
    Reason.PRODUCT: "Nothing: a product works in tiles, and this needs more than one.",
    Reason.OPERAND: "Nothing: each element of an operand is used many times, so it is stored once.",
    Reason.LAYOUT: "Give both the same memory layout, or reduce along the contiguous dimension.",
}

FOR_CALLS = {
    CallKind.LIBRARY: "Nothing: a tuned library does this work, and needs its operands in memory.",
    CallKind.FALLBACK: "Write it with operators that docs/operators.md lists as compiled.",
    CallKind.HOST: "Keep the value in a tensor, and avoid .item() and sizes that depend on data.",
}
