import pytest

from anyshard.training.report.gpu_timeline import gpu_seconds


def host(name, start, end):
    return {"cat": "user_annotation", "name": f"anyshard.{name}", "ts": start * 1e6, "dur": (end - start) * 1e6}


def launch(name, at, start, end, call="cuda_runtime"):
    link = {"correlation": at}
    return [
        {"cat": call, "name": "launch", "ts": at * 1e6, "dur": 1, "args": link},
        {"cat": "kernel", "name": name, "ts": start * 1e6, "dur": (end - start) * 1e6, "args": link},
    ]


def test_each_moment_goes_to_what_holds_the_gpu_up():
    events = [
        *(host("other", 0, 100), host("data", 0, 3), host("compute.F", 3, 20), host("optimizer", 20, 30)),
        *launch("product", 4, 5, 40),
        # It runs while the host is in the optimizer, but was launched before.
        *launch("norm", 5, 40, 50, "cuda_driver"),
        *launch("ncclDevKernel_AllReduce_Sum", 6, 30, 57),
        *launch("ncclDevKernel_SendRecv", 7, 55, 68),
        *launch("product", 8, 68, 70),
        *launch("adamw_update", 21, 90, 110),
        *launch("of a validation", 120, 121, 130),
        host("communication", 120, 125),
        {"cat": "gpu_user_annotation", "name": "anyshard.compute.F", "ts": 5e6, "dur": 65e6},
        {"ph": "M", "name": "process_name"},
    ]
    by_part, by_kernel = gpu_seconds(events)
    expected = {"data": 3, "other": 2 + 20, "compute": 47, "communication": 7, "bubble": 11, "optimizer": 20}
    assert by_part == pytest.approx(expected)
    assert by_kernel["product"] == 37 and "of a validation" not in by_kernel
