"""The Python of the README, the docs and the examples runs; all commands and links exist."""

import pkgutil
import re
import runpy
import shlex
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
import typer
from support import (
    DEVICE,
    EDGES,
    FORCE,
    NODES,
    WIDTH,
    Traced,
    check,
    graph,
    index,
    rand,
    run_python,
    slow,
    weight,
    without_inductor,
)
from support.networks import Network
from support.pages import ROOT, blocks

import meshfuse
from meshfuse import internals, workarounds
from meshfuse.cli.app import app
from meshfuse.compiler import table
from meshfuse.compiler.options import read_options

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = ROOT / "examples/message_passing.py"


def run_blocks(page, **scope):
    """The page's Python, given what it leaves to the reader. Returns the names that it leaves."""
    for code in blocks(page, "python"):
        exec(code.replace(".cuda()", f".to({DEVICE!r})").replace('"cuda"', repr(DEVICE)), scope)
    return scope


@pytest.fixture
def quick(monkeypatch):
    """Where the docs name the backend, the rules run and no code is built."""
    traced, real = Traced({}), torch.compile

    def compile_quickly(function=None, *, backend, mode=None, options=None, **rest):
        if callable(backend):  # that of `explain`
            return real(function, backend=backend)
        assert backend == "meshfuse"
        read_options(mode, options)
        decorate = partial(real, backend=traced, **rest)
        return decorate if function is None else decorate(function)

    monkeypatch.setattr(torch, "compile", compile_quickly)
    return traced


def test_each_page_with_python_is_run_here():
    with_python = {page.relative_to(ROOT).as_posix() for page in PAGES if blocks(page, "python")}
    source = Path(__file__).read_text(encoding="utf-8")
    assert with_python == set(re.findall(r'run_blocks\("(.+?)"', source))


def test_the_readme_shows_the_examples_code_and_report(monkeypatch, capsys):
    monkeypatch.chdir(EXAMPLE.parent)
    [shown], source = blocks("README.md", "python"), EXAMPLE.read_text(encoding="utf-8")
    program = source[source.index("import torch") :].splitlines()
    assert list(filter(None, shown.splitlines())) == [s for s in program if "meshfuse" in s]
    on_gpu = re.search(r'= "cuda"(.*)', source)[1]  # as `meta` tensors, on any machine
    set_up = re.sub(
        r'= "c(uda|pu)".*', f'= "meta"{on_gpu}', source[: source.index("model.compile")]
    )
    exec(compile(set_up, EXAMPLE, "exec"), scope := {})
    run_blocks("README.md", **{n: scope[n] for n in ("model", "x", "e", "senders", "receivers")})
    assert capsys.readouterr().out.startswith(blocks("README.md", "text")[0])


def test_the_readmes_example_learns():
    finished = run_python(EXAMPLE)
    assert finished.returncode == 0, finished.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", finished.stdout)]
    assert losses[-1] < 0.8 * losses[0]


def test_the_physics_informed_example_solves_its_equation(plain_cpu, capsys):
    with without_inductor() as graphs:
        runpy.run_path(str(ROOT / "examples/physics_informed.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) < 1e-2
    assert len(graphs) == 3  # the network, its gradient, and that one's


def test_the_code_for_derivatives(plain_cpu):
    model = torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Tanh()).to(DEVICE)
    given = {name: rand(5, 3, grad=False) for name in ("positions", "measured")}
    with without_inductor() as graphs, internals.tracing_autograd():  # which undoes the setting
        run_blocks("docs/derivatives.md", torch=torch, model=model, **given)
    assert len(graphs) == 3
    assert model[0].weight.grad.any()


def test_the_code_of_the_interface(quick):
    def flux(state, nodes, normals):
        return state[:, nodes] * normals.sum(0)

    state = rand(4, NODES)
    boundaries = [SimpleNamespace(nodes=index(count=n), normals=rand(3, n)) for n in (2, 5)]
    names = {"model": Network(), "fn": torch.sin, "flux": flux, "boundaries": boundaries}
    scope = run_blocks("docs/interface.md", torch=torch, meshfuse=meshfuse, state=state, **names)
    torch.testing.assert_close(scope["step"](state), state.sin())
    expected = [flux(state, boundary.nodes, boundary.normals) for boundary in boundaries]
    torch.testing.assert_close(scope["fluxes"], expected)
    assert scope["report"].applied == {"affine": 1}


def test_the_code_for_less_memory(quick):
    model, arguments = Network().to(DEVICE), graph()
    scope = run_blocks("docs/memory.md", torch=torch, model=model, arguments=arguments)
    torch.testing.assert_close(scope["results"], model(*arguments))


def test_the_small_graph_of_the_architecture():
    step = run_blocks("docs/architecture.md", torch=torch, F=F, __name__=__name__)["step"]
    backend = check(step, (*graph(), weight(WIDTH, 3 * WIDTH), weight(WIDTH, WIDTH)))
    targets = Counter(str(node.target) for node in backend.rewritten[0].graph.nodes)
    shown = Counter(
        re.findall(r"(\w+)\(", re.sub("#.*", "", blocks("docs/architecture.md", "text")[1]))
    )
    assert shown
    assert {name: targets[f"meshfuse.{name}.default"] for name in shown} == shown


def test_the_toy_rule_passes_its_tests():
    scope = run_blocks("docs/architecture.md", torch=torch, F=F, __name__=__name__)
    [line] = re.findall(r"`(Pass\(.*?)`", (ROOT / "docs/architecture.md").read_text("utf-8"))
    table.PASSES.insert(0, eval(line, vars(table) | scope))
    try:
        scope["test_it_applies"]()
        scope["test_a_root_with_a_second_reader_is_declined"]()
    finally:
        del table.PASSES[0]


def features(count):
    return [rand(EDGES, WIDTH) for _ in range(count)]


def squares(count):
    return [weight(WIDTH, WIDTH) for _ in range(count)]


# For each function in rules.md: the rule that it shows, and its arguments.
EXAMPLES = {
    "repeated": ("dedupe", lambda: (rand(NODES, WIDTH), torch.stack([index(), index()]))),
    "volume_term": (
        "elements",
        lambda: [rand(2, *shape, grad=False).abs() + 1 for shape in ((260, 4), (260, 1), (4, 4))],
    ),
    "fluxes": ("batch", lambda: ([rand(rows, 4, grad=False) for rows in (5, 7, 9)],)),
    "flux": ("fields", lambda: [rand(EDGES, grad=False).abs() + 1 for _ in range(4)]),
    "edge_input": ("split_linear", lambda: (*graph(), weight(WIDTH, 3 * WIDTH))),
    "edge_conv": (
        "split_linear",
        lambda: (*(t.half() for t in (rand(NODES, WIDTH), *squares(1))), index(), index()),
    ),
    "neighbour_mean": (
        "sorted_segments",
        lambda: (rand(NODES, WIDTH), index(), torch.arange(0, EDGES + 1, 4, device=DEVICE)),
    ),
    "attend_nearby": ("attention", lambda: [*(rand(1, 1, 40, 16) for _ in "qkv"), rand(40, 2)]),
    "attend": ("attention", lambda: [rand(2, 2, 16, 16, grad=False) for _ in range(4)]),
    "graph_attention": (
        "messages",
        lambda: (*[rand(NODES, 2, 16) for _ in "qkv"], index(), index()),
    ),
    "edge_update": (
        "dense_layers",
        lambda: (
            *(rand(rows, WIDTH).half() for rows in (EDGES, NODES)),
            *(index() for _ in range(2)),
            *(weight(WIDTH, k * WIDTH).half() for k in (3, 1)),
        ),
    ),
    "mlp": ("affine", lambda: (*features(1), *squares(1), rand(WIDTH), *squares(1))),
    "query_key_value": ("affine", lambda: features(1) + squares(3)),
    "update": ("norm", lambda: (*features(2), rand(NODES, WIDTH), index())),
    "spelled_out": ("norm", lambda: (*features(1), rand(WIDTH), rand(WIDTH))),
    "aggregate": ("segment_sum", lambda: (rand(NODES, WIDTH), index(), index())),
    "scores": ("matmul", lambda: [rand(2, 16, 3, 16) for _ in range(2)]),
}


@pytest.mark.parametrize(
    "name", re.findall(r"^def (\w+)", "".join(blocks("docs/rules.md", "python")), re.M)
)
def test_each_example_shows_its_rule(name):
    rule, arguments = EXAMPLES[name]
    example = run_blocks("docs/rules.md", torch=torch, F=F, __name__=__name__)[name]
    assert rule in check(example, arguments()).applied


def test_the_docs_name_every_pass_and_every_workaround():
    rules, faults = (
        (ROOT / f"docs/{page}.md").read_text("utf-8") for page in ("rules", "pytorch-faults")
    )
    assert [p.name for p in table.PASSES if not p.required and f"`{p.name}`" not in rules] == []
    files = {file.name for file in pkgutil.iter_modules(workarounds.__path__)}
    assert set(re.findall(r"^\| `(\w+)`", faults, re.MULTILINE)) == files


def test_the_code_for_many_ranks(quick, plain_cpu):
    x, _, senders, receivers = graph(device="cpu")
    names = {"torch": torch, "x": x, "senders": senders, "receivers": receivers}
    y = run_blocks("docs/distributed.md", **names)["y"]
    torch.testing.assert_close(y.cpu(), x.index_add(0, receivers, x[senders].tanh()))
    assert quick.graphs


def test_the_code_for_graphcast(quick, plain_cpu, monkeypatch, tmp_path, capsys):
    graphcast = pytest.importorskip("meshfuse.graphcast")
    golden = ROOT / "tests/graphcast/golden"
    for name, target in {"era5.nc": "input.nc", "stats": ""}.items():
        (tmp_path / name).symlink_to(golden / target)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MESHFUSE_CACHE", str(tmp_path))
    names = ("2m_temperature",)
    task = graphcast.Task(inputs=names, targets=names, forcings=(), levels=())
    blank = graphcast.Checkpoint(graphcast.Architecture(mesh_level=1, width=8, depth=1), task)
    domain = graphcast.Domain(graphcast.Grid.regular(10))
    model = graphcast.GraphCast(blank, graphcast.Statistics.load(golden), domain)
    model.checkpoint().save("small.npz")
    scope = run_blocks("docs/graphcast.md")
    assert len(re.findall(r"tensor\(\d{3}\.", capsys.readouterr().out)) == 4  # kelvins
    assert any(p.grad is not None and p.grad.any() for p in scope["model"].parameters())
    assert graphcast.Checkpoint.load("tuned.npz").task == scope["checkpoint"].task
    assert quick.graphs


def test_the_code_for_the_solver(quick, plain_cpu, monkeypatch, tmp_path):
    """A slow, even flow along a channel, which stays as it is."""
    dg, meshio = pytest.importorskip("meshfuse.dg"), pytest.importorskip("meshio")
    vertices = [[x, y, 0] for x in (0, 50) for y in (0, 50)]
    cells = [("line", [[0, 1], [2, 3], [0, 2], [1, 3]]), ("triangle", [[0, 1, 2], [1, 2, 3]])]
    tags = {f"gmsh:{kind}": [[1, 1, 2, 3], [4, 4]] for kind in ("physical", "geometrical")}
    names = {"inlet": [1, 1], "front": [2, 1], "back": [3, 1]}
    monkeypatch.chdir(tmp_path)
    channel = meshio.Mesh(vertices, cells, cell_data=tags, field_data=names)
    meshio.gmsh.write("channel.msh", channel, "2.2")

    def even(points, time=None):
        one = torch.ones_like(points[0])
        return dg.Euler().state(one, torch.stack([0.1 * one, 0 * one]), one)

    scope = run_blocks("docs/dg.md", inflow=even, initial=even)
    assert scope["state"].time == 2
    torch.testing.assert_close(scope["state"].values, even(scope["space"].points))
    assert len(meshio.read("flow.vtu").points)


def test_the_code_for_onnx(quick, plain_cpu, monkeypatch, tmp_path):
    graphs = pytest.importorskip("support.onnx.graphs")
    text = """(int64[B, L] input_ids, int64[B, L] attention_mask) => (float[B, L] hidden) {
        kept = Mul(input_ids, attention_mask)
        hidden = Gather(table, kept)
    }"""
    monkeypatch.chdir(tmp_path)
    graphs.save(tmp_path, graphs.parse(text, table=(table := graphs.floats(NODES))))
    ids, mask = index().view(2, -1), index(2).view(2, -1)
    hidden = run_blocks("docs/onnx.md", ids=ids, mask=mask)["hidden"]
    torch.testing.assert_close(hidden, torch.tensor(table, device=DEVICE)[ids * mask])
    assert quick.graphs


def test_the_code_for_deployment(quick, plain_cpu, monkeypatch, tmp_path):
    """The file holds no operator of ours, and gets the model's rules once it is loaded."""
    monkeypatch.chdir(tmp_path)
    model, arguments = Network(sum="index_add"), graph(grad=False)
    model.compile(backend="meshfuse")
    names = dict(zip(("x", "e", "senders", "receivers"), arguments, strict=True))
    scope = run_blocks("docs/deployment.md", torch=torch, model=model, **names)
    assert "meshfuse" not in scope["program"].graph_module.code
    assert quick.graphs
    with torch.no_grad():
        other = graph(NODES + 3, EDGES + 5, grad=False)
        torch.testing.assert_close(scope["loaded"](*other), model.forward(*other))
        monkeypatch.setenv("TRITON_INTERPRET", str(int(DEVICE == "cpu")))
        shipped, own = (
            meshfuse.explain(each, arguments, options=FORCE).applied | {"dedupe": 0}
            for each in (scope["loaded"], model)
        )
    assert shipped == own
    assert own["affine"] == own["norm"] == 2


def test_a_foreign_norm_is_swapped_and_keeps_its_weights():
    theirs, other = (
        type("FusedLayerNorm", (torch.nn.LayerNorm,), {"__module__": package})
        for package in ("apex.normalization", "torch_geometric.nn")
    )
    model = torch.nn.Sequential(theirs(4, 1e-3), other(4), theirs(4, elementwise_affine=False))
    weight = model[0].weight
    run_blocks("docs/libraries.md", torch=torch, model=model, neuralop=Mock())
    assert (type(model[0]), model[0].eps) == (torch.nn.LayerNorm, 1e-3)
    assert model[0].weight is weight
    assert type(model[1]) is other
    assert (type(model[2]), model[2].weight) == (torch.nn.LayerNorm, None)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if "meshfuse" in words and "..." not in words:
            command, words = typer.main.get_command(app), words[words.index("meshfuse") + 1 :]
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            command.make_context("meshfuse", words)
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = (page.parent / path if path else page).read_text(encoding="utf-8")
        headings = re.findall(r"^#+ (.*)", target, re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
        assert not anchor or anchor in anchors, (path, anchor)


def test_the_translation_example_on_a_tiny_model(quick, plain_cpu, tmp_path, monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=256, decoder_start_token_id=0, **sizes)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr("sys.argv", ["translate.py", "--model", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples/translate.py"), run_name="__main__")
    assert "tokens as eager" in capsys.readouterr().out
    assert quick.graphs


def test_weathernext2s_example_and_page(quick, plain_cpu, monkeypatch, capsys):
    pytest.importorskip("transformers", "5.27")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(meshfuse, "explain", lambda *_: None)  # which has a backend of its own
    made = runpy.run_path(str(ROOT / "examples/weathernext2.py"))
    assert float(capsys.readouterr().out.split()[-1]) < 1e-5
    names = "grid_features", "global_features", "attention_mask", "noise"
    given = dict(zip(names, made["inputs"], strict=True))
    with torch.no_grad():
        scope = run_blocks("docs/weathernext2.md", model=made["model"], **given)
    torch.testing.assert_close(scope["prediction"], made["eager"])
    assert quick.graphs


@slow
def test_the_translation_example():
    finished = run_python(ROOT / "examples/translate.py")
    assert finished.returncode == 0, finished.stderr
    assert "Das Wetter" in finished.stdout
