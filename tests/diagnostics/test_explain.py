import inspect

import pytest
import torch
from support import FORCE, graph, rand
from support.networks import Network
from torch import nn

import meshfuse
from meshfuse.diagnostics.report import Report
from meshfuse.graph.decisions import Decision, Record


def test_it_names_the_rule_the_line_and_the_reason():
    def fn(x, i, *, reduce):
        return x.scatter_reduce(0, i[:, None].expand(-1, 32), x[i] * x[i], reduce)

    x, _, senders, _ = graph(grad=False)
    report = meshfuse.explain(fn, (x, senders), {"reduce": "amax"})
    line = f"{__file__}:{inspect.getsourcelines(fn)[1] + 1}"
    assert report.applied == {"dedupe": 1}
    reason = "it reduces by 'amax' into a tensor not known to be constant"
    assert report.declined == [("segment_sum", line, reason)]
    assert report.nodes_before == 6
    assert all(word in str(report) for word in ("dedupe", "declined", "amax", "test_explain.py"))


def test_it_generates_no_code_and_can_be_repeated(monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", None)
    monkeypatch.setattr("meshfuse.kernels.matmul.epilogue.launch", None)
    assert meshfuse.explain(Network(checkpoint=True), graph(), options=FORCE).applied["affine"] == 2

    def fn(x):
        return x.sin() + x.sin()

    for _ in range(10):  # more than Dynamo's limit on recompiles
        assert meshfuse.explain(fn, (rand(3),)).applied == {"dedupe": 1}


def test_it_sees_through_an_earlier_compile():
    network, arguments = Network(), graph()
    wrapped = torch.compile(network, backend="meshfuse")
    assert meshfuse.explain(wrapped, arguments, options=FORCE).applied["affine"] == 2
    network.compile(backend="meshfuse")
    assert meshfuse.explain(network, arguments, options=FORCE).applied["affine"] == 2


def test_it_leaves_state_as_it_was():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Dropout())
    x = torch.randn(8, 4)
    before = [t.clone() for t in (x, *model.buffers(), torch.get_rng_state())]
    meshfuse.explain(model, (x,))
    assert all(map(torch.equal, before, (x, *model.buffers(), torch.get_rng_state())))


@pytest.mark.parametrize("function", [meshfuse.explain, meshfuse.compare])
def test_bad_calls_are_named(function):
    with pytest.raises(TypeError, match=r"tuple of arguments.* got Tensor"):
        function(torch.sin, rand(2))
    with pytest.raises(TypeError, match="function or a module, got str"):
        function("model", ())


def test_users_text_stays_text(tmp_path):
    line = "<script>[bold]{x}.py:3"
    report = Report(Record(declined=[Decision("norm", line, "a & b")]))
    assert line in str(report)
    report.save(tmp_path / "x.html")
    page = (tmp_path / "x.html").read_text()
    assert "<td>&lt;script&gt;[bold]{x}.py:3</td><td>a &amp; b</td>" in page
    assert [path.name for path in tmp_path.iterdir()] == ["x.html"]


def test_saving_refuses_a_bad_path(tmp_path):
    with pytest.raises(ValueError, match=r"x\.png"):
        Report(Record()).save(tmp_path / "x.png")
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        Report(Record()).save(tmp_path / "absent" / "x.html")


def test_the_picture_folds_repeats_and_keeps_source_as_text(tmp_path):
    def fn(x):
        for _ in range(300):
            x = x.sin() + len("<b>&")
        return x

    meshfuse.explain(fn, (torch.ones(3),)).save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count("<circle") == 4
    assert page.count("<b>&times; 600</b>") == 2
    assert "len(&quot;&lt;b&gt;&amp;&quot;)" in page


def test_it_says_when_code_runs_between_graphs():
    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    assert "in 2 graphs" in str(meshfuse.explain(broken, (rand(3),)))
    assert "graphs" not in str(meshfuse.explain(lambda x: x.sin(), (rand(3),)))


def test_a_long_line_keeps_its_number_whole():
    line = "/" + "folder/" * 20 + "model.py:265"
    report = Report(Record(declined=[Decision("norm", line, "a long reason " * 9)]))
    assert line in str(report)
    assert str(report).count("reason") == 9


def test_lazy_buffers_are_refused_until_they_have_a_shape():
    model, x = nn.LazyBatchNorm1d(), torch.randn(8, 4)
    with pytest.raises(ValueError, match="call it once first"):
        meshfuse.explain(model, (x,))
    model(x)
    assert meshfuse.explain(model, (x,)).nodes_before
