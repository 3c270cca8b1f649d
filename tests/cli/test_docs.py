"""The README's code, the docs' recipes and the example run; all commands and links exist."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
import typer
from networks import Network
from support import Traced, graph, run_python, slow

from meshfuse.cli.app import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def test_the_readmes_code(capsys, plain_cpu):
    names = dict(zip(("x", "e", "senders", "receivers"), graph(200, 9000), strict=True))
    for code in blocks("README.md", "python"):
        exec(code, {"model": Network(), **names})
    assert "split_linear" in capsys.readouterr().out


def test_the_code_for_many_ranks(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda **_: lambda function: function)
    x, _, senders, receivers = graph(device="cpu")
    scope = {"torch": torch, "x": x, "senders": senders, "receivers": receivers}
    exec(blocks("docs/distributed.md", "python")[0], scope)
    torch.testing.assert_close(scope["y"], x.index_add(0, receivers, x[senders].tanh()))


def test_a_foreign_norm_is_swapped_and_keeps_its_weights():
    theirs, other = (
        type("FusedLayerNorm", (torch.nn.LayerNorm,), {"__module__": package})
        for package in ("apex.normalization", "torch_geometric.nn")
    )
    model = torch.nn.Sequential(theirs(4, 1e-3), other(4), theirs(4, elementwise_affine=False))
    weight = model[0].weight
    exec(blocks("docs/libraries.md", "python")[0], {"torch": torch, "model": model})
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


def test_the_chart_shows_todays_figures():
    drawn = runpy.run_path(str(ROOT / "docs/chart.py"))["draw"]()
    assert drawn == (ROOT / "docs/speed.svg").read_text(encoding="utf-8")


def test_the_translation_example_on_a_tiny_model(tmp_path, monkeypatch, capsys, plain_cpu):
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=256, decoder_start_token_id=0, **sizes)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    quick, real = Traced({}), torch.compile
    monkeypatch.setattr(torch, "compile", lambda fn, **_: real(fn, backend=quick))
    monkeypatch.setattr("sys.argv", ["translate.py", "--model", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples/translate.py"), run_name="__main__")
    assert "tokens as eager" in capsys.readouterr().out
    assert quick.graphs


@slow
def test_the_translation_example():
    finished = run_python(ROOT / "examples/translate.py")
    assert finished.returncode == 0, finished.stderr
    assert "Das Wetter" in finished.stdout
