"""`tw.testing`."""

import csv

import pytest
import torch

import tilewright as tw


@pytest.mark.parametrize("bench", [tw.testing.do_bench, tw.testing.do_bench_cudagraph])
def test_summaries_and_gradients(bench):
    x = torch.ones(64, device=tw.runtime.driver.active.get_active_torch_device(), requires_grad=True)
    x.grad = torch.ones_like(x)
    median, low, high = bench(x.detach().exp, rep=2, quantiles=[0.5, 0.2, 0.8], grad_to_none=[x])
    assert 0 < low <= median <= high and x.grad is None
    assert isinstance(bench(x.detach().exp, rep=2), float) and min(bench(x.detach().exp, rep=2, return_mode="all")) > 0
    with pytest.raises(ValueError, match="return_mode"):
        bench(x.exp, return_mode="fastest")


def test_a_report_prints_and_saves_its_table_and_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib").use("agg")
    benchmark = tw.testing.Benchmark(["m", "n"], [2, (3, 4)], "power", [1, 2], ["a", "b"], '<"area">', {"unit": 0.5})

    @tw.testing.perf_report(benchmark)
    def area(m, n, power, unit):
        value = (m * n) ** power * unit
        return (value, value - 1, value + 1) if power == 1 else value

    area.run(print_data=True, save_path=tmp_path, save_precision=1)
    table = [["m", "n", "a", "b"], ["2", "2", "2.0", "8.0"], ["3", "4", "6.0", "72.0"]]
    assert [line.split() for line in capsys.readouterr().out.splitlines()[1:]] == table
    assert list(csv.reader((tmp_path / '<"area">.csv').read_text().splitlines())) == table
    assert (tmp_path / '<"area">.png').read_bytes().startswith(b"\x89PNG")
    assert "&lt;&quot;area" in (tmp_path / "results.html").read_text()


def test_assert_close():
    tw.testing.assert_close(torch.ones(2, dtype=torch.bfloat16), [1.005, 1])
    with pytest.raises(AssertionError):
        tw.testing.assert_close(torch.ones(2), [1.005, 1], atol=lambda dtype: 1e-3)
    with pytest.raises(AssertionError):
        tw.testing.assert_close(torch.tensor([1j]), torch.tensor([2j]))
