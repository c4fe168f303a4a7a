"""What can be known of the GPU code without a GPU, for every workload at its full size."""

import re
import subprocess

import pytest
import triton

from bench.traffic import least_bytes, plans, trace
from bench.workloads import WORKLOADS
from loopfuse.compiler.triton.tiling import Card
from loopfuse.runtime.triton_build import H100, compile_variant

OTHER_CARDS = [Card("cuda", 80, 108), Card("hip", "gfx942", 304, warp_size=64)]

RAGGED = """
    masked_softmax box_iou nearest_point normalise_vectors image_preprocessing tiny_chain
    adamw_many log_softmax_few_rows
""".split()
"""Rows that are short and not a multiple of 16 bytes, or too little work to fill vectors."""

INTERLEAVED = """
    complex_rotary filtered_log_spectrum local_variance scale_relu_max_pool message_passing
    upsample_add weighted_embedding_bag
""".split()
"""Complex pairs, windows and scatters, which are read or written one element at a time."""

FEW_RESULTS = """
    cross_entropy binary_cross_entropy column_statistics bias_gradient tensor_summary
    row_and_column_sums argmax_rows gather_pool drawdown sample_tokens
""".split()

AT_THE_MINIMUM = """
    bias_gelu_tanh bias_gelu swiglu scale_add_relu batch_norm_hardswish layer_norm
    layer_norm_narrow residual_rms_norm masked_softmax softmax_channels rotary adamw lstm_cell
    quantise_rows transpose_add to_channels_last image_preprocessing heat_stencil cross_entropy
    layer_norm_training rms_norm_training row_and_column_sums tensor_summary
""".split()


def stack_bytes(cubin, folder):
    path = folder / "kernel.cubin"
    path.write_bytes(cubin)
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", path]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.many_cases
def test_workload_builds(name, dynamic, tmp_path):
    compilations = trace(WORKLOADS[name], dynamic)
    for card in OTHER_CARDS:
        for plan in plans(compilations, card):
            assert all(compile_variant(program.variant, card).kernel for program in plan.programs)

    planned = list(plans(compilations))
    built = {p: compile_variant(p.variant, H100) for plan in planned for p in plan.programs}
    for program, kernel in built.items():
        assert stack_bytes(kernel.asm["cubin"], tmp_path) == 0, f"{program.variant.name} spills"
    if name not in RAGGED + INTERLEAVED:
        main = max(planned, key=lambda plan: plan.bytes_moved)
        ptx = built[main.programs[0]].asm["ptx"]
        assert re.search(r"ld\.global\S*\.v4\.b32|cp\.async\.cg", ptx)
        assert name in FEW_RESULTS or re.search(r"st\.global\S*\.v4\.b32", ptx)
    if name in AT_THE_MINIMUM:
        assert sum(plan.bytes_moved for plan in planned) <= 1.02 * least_bytes(compilations)


@pytest.mark.parametrize("name", ["complex_rotary", "scale_relu_max_pool", "upsample_add"])
def test_a_warp_reads_along_a_strided_row(name):
    """Were its lanes in different rows, each would fetch a cache line of its own."""
    main = max(plans(trace(WORKLOADS[name])), key=lambda plan: plan.bytes_moved)
    code = compile_variant(main.programs[0].variant, H100).asm["ttgir"]
    layouts = re.findall(r"threadsPerWarp = \[(.*?)\]", code)
    assert layouts and all(layout.endswith("32") for layout in layouts)


def test_cross_entropy_never_stores_log_probabilities():
    workload = WORKLOADS["cross_entropy_training"]
    rows, classes = workload.sizes["gpu"]
    moved = sum(plan.bytes_moved for plan in plans(trace(workload)))
    assert moved < 3.01 * rows * classes * 2  # the logits read twice, and their gradient written
