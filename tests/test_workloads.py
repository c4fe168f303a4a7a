"""Every benchmark workload, at a small ragged size."""

import pytest

from bench.workloads import WORKLOADS

ONE_KERNEL = """
    bias_gelu swiglu layer_norm residual_rms_norm masked_softmax softmax_channels rotary adamw
    lstm_cell quantise_rows column_statistics tensor_summary row_and_column_sums transpose_add
    image_preprocessing heat_stencil gather_pool nearest_point normalise_vectors
""".split()


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.many_cases
def test_workload(target, name, dynamic):
    function, args = WORKLOADS[name].program("test", "cpu")
    if WORKLOADS[name].is_random:
        assert target.compile(function, dynamic)(*target.place(args)).shape == function(*args).shape
        return
    launches = 1 if name in ONE_KERNEL and not dynamic else None
    tolerance = {} if name.startswith("half") else {"rtol": 1e-5, "atol": 1e-5}
    target.check(function, *args, dynamic=dynamic, launches=launches, **tolerance)
