"""The docs show the results file, and a run can be merged into it."""

import json
import re
import shutil

import pytest
import typer
from support.pages import ROOT
from typer.testing import CliRunner

for name in ("matplotlib", "meshio", "modepy", "onnx", "pymetis", "xarray"):
    pytest.importorskip(name, reason="publishing lists the cases of every suite")

import publish  # noqa: E402
from figures import charts, pages, results, tables  # noqa: E402

MACHINE = {"PyTorch": "2.12.1+cu130", "GPU": "Card X, 80 GiB", "CPU": "x86_64, 4 threads, Linux"}


def compared(suite, case, stock, ours, **others):
    variants = {"eager": 3 * stock, "stock": stock, "meshfuse": ours}
    figures = {n: {"milliseconds": ms, "peak_bytes": ms * 2**30} for n, ms in variants.items()}
    return {"suite": suite, "case": case, "speedup": stock / ours, **figures, **others}


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    monkeypatch.setattr(publish, "ROOT", tmp_path)
    return tmp_path


def merge(root, entries, arguments=("--commit", "abcdef0123"), **others):
    document = {"version": 1, "machine": MACHINE, "results": entries, **others}
    (root / "run.json").write_text(json.dumps(document))
    app = typer.Typer()
    app.command()(publish.publish)
    return CliRunner().invoke(app, [str(root / "run.json"), *arguments], env={"COLUMNS": "400"})


def read(root, name):
    return (root / name).read_text(encoding="utf-8")


def test_the_docs_show_the_current_results():
    current = results.load(ROOT / pages.RESULTS)
    assert pages.outdated(ROOT, current) == [], "run `python docs/publish.py`"
    assert results.as_text(results.in_order(current)) == read(ROOT, pages.RESULTS)
    assert all(re.fullmatch("[0-9a-f]{7}", e["commit"]) and e["card"] for e in current.values())


def test_every_table_is_on_a_page():
    text = "".join(read(ROOT, page) for page in ["README.md", *ROOT.glob("docs/*.md")])
    assert set(re.findall("<!-- generated: (.+?) -->", text)) == tables.WRITERS.keys()


def test_an_edited_page_or_result_is_noticed(checkout):
    current, page = results.load(checkout / pages.RESULTS), checkout / "docs/libraries.md"
    page.write_text(read(checkout, page).replace("| GPT-2 | ", "| GPT-2 | 1"), encoding="utf-8")
    assert pages.outdated(checkout, current) == [page]
    current["norm", "32 x 32, float16"]["milliseconds"]["ours"] *= 2
    current[next(iter(charts.BARS.values()))]["speedup"] /= 2
    stale = {path.name for path in pages.update(checkout, current)}
    assert stale == {"libraries.md", "performance.md", "speed.svg", "norm-bandwidth.svg"}
    assert pages.outdated(checkout, current) == []


def test_a_run_replaces_its_cases_and_leaves_the_others(checkout):
    before = results.load(checkout / pages.RESULTS)
    entries = [
        compared("processor", "bfloat16, training", 8.0, 2.0, layers=4, kernels={"ours": []}),
        compared("networks", "attention_mesh, training", 4.0, 5.0, anemoi={"milliseconds": 2.5}),
        compared("networks", "gatv2, training", 6.0, 3.0, accurate=False),
        compared("cpu", "float32, training", 2.0, 1.0),
        compared("layers", "an old name", 2.0, 1.0),
        {"suite": "layers", "case": "GINE", "failure": "Traceback"},
        {"suite": "libraries", "case": "GNNProcessor", "skipped": "this needs anemoi"},
    ]
    finished = merge(checkout, entries)
    assert finished.exit_code == 0, finished.output
    assert "Left out layers/GINE" in finished.output
    assert "Dropped layers/an old name" in finished.output

    after = results.load(checkout / pages.RESULTS)
    changed = {key for key in after.keys() | before.keys() if after.get(key) != before.get(key)}
    assert changed == results.keyed(entries[:4]).keys()
    assert "kernels" not in after["processor", "bfloat16, training"]
    assert "4 threads" in after["cpu", "float32, training"]["card"]
    page = read(checkout, "docs/performance.md")
    assert "| bfloat16, training | 6.00 | 2.00 | 0.50 | 4.00\u00d7 | 8.00 | 2.00 |" in page
    assert "For `bfloat16, training`: Card X, PyTorch 2.12, commit abcdef0." in page
    assert "| 4.00 | 5.00 | 0.80\u00d7 | 4.00 | 5.00 | 2.50 | 0.50\u00d7 |" in page
    assert "| gatv2, training (**inaccurate**) |" in page
    assert ">0.80&#215;<" in read(checkout, pages.SPEED_CHART)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"arguments": []}, "hash of the measured commit"),
        ({"arguments": ["--commit", "HEAD"]}, "hash of the measured commit"),
        ({"options": {"max_autotune": True}}, "the docs give the defaults"),
        ({"version": 2}, "is not a file that"),
    ],
)
def test_a_run_that_cannot_be_published_changes_nothing(checkout, how, message):
    finished = merge(checkout, [compared("layers", "GINE", 2.0, 1.0)], **how)
    assert (finished.exit_code, message in finished.output) == (2, True)
    assert read(checkout, pages.RESULTS) == read(ROOT, pages.RESULTS)
