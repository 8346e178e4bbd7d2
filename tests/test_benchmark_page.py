"""How benchmarks/report.py turns results into docs/benchmarks.md. The figures here are made up."""

import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8")
pytest.importorskip("fcntl", reason="the benchmarks need POSIX")
with pytest.MonkeyPatch.context() as patch:  # the scripts' names are not to hide other tests' modules
    patch.syspath_prepend(ROOT / "benchmarks")
    layer_jobs, page, report, results, turns = map(
        importlib.import_module, ["layer_jobs", "page", "report", "results", "turns"]
    )


def planned(*argv):
    arguments = report.parse(["--device", "cpu", *argv])
    return [job for jobs in report.rounds(arguments, Path("unused")) for job in jobs]


def made_up(*argv):
    """Everything that these options' jobs owe. A layer takes us 20 µs and a peer 24, and DAC runs at 400 TFLOP/s."""
    values = {results.SETUP: "A card; torch 0", results.PEAK: 800.0}
    for key in (key for job in planned(*argv) for key in job.owes):
        if key.quantity == "µs":
            values[key] = 20.0 if key.case == "snakefuse" else 24.0
            values |= {key._replace(quantity="error"): 1e-3, key._replace(quantity="choice"): "the best"}
        values.setdefault(key, {"GFLOP": 800.0, "ours": 2.0}.get(key.quantity, 6.0))
    return [results.Result(key, value) for key, value in values.items()]


def blocks(text):
    return dict(re.findall(r"<!-- begin (\S+) -->(.*?)<!-- end \1 -->", text, re.DOTALL))


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Returns the blocks that differ from the repository's."""
    monkeypatch.setattr(report.model_tables, "chart", lambda figures: b"a chart")

    def publish(figures, partial=False):
        report.publish([results.Result.from_json(each.to_json()) for each in figures], tmp_path, partial)
        text = (tmp_path / report.PAGE).read_text(encoding="utf-8")
        empty = dict.fromkeys(report.BLOCKS, "")
        assert page.rewritten(text, empty) == page.rewritten(PAGE, empty)
        return {name: block for name, block in blocks(text).items() if block != blocks(PAGE)[name]}

    return publish


def test_a_whole_run_rewrites_every_block(publish, tmp_path):
    written = publish(made_up())
    assert list(written) == list(report.BLOCKS) == list(blocks(PAGE))
    assert all("A card" in block and results.ABSENT not in block for block in written.values())
    assert "| 2.00 | 3.00× | 800 | 50% |" in written["long"]
    assert "DAC reaches 50.0% of the matmul peak" in written["long"]
    assert "1.20× over the two fused peers at worst" in written["conv"]
    assert "× over eager (median)" in written["conv"]
    assert "| 495 | 62% | 1.0e-03 |" in written["conv"]
    assert (tmp_path / report.CHART).exists()


def test_the_page_has_the_form_that_a_run_writes(publish):
    def form(block):
        """The tables' heads, their rows' names and widths, and the sentences with their numbers left out."""
        for paragraph in block.strip().split("\n\n")[:-1]:  # the last names the machine
            if paragraph.startswith("|"):
                head, rule, *rows = paragraph.splitlines()
                yield head, rule, [(row.split("|")[1], row.count("|")) for row in rows]
            else:
                yield re.sub(r"[\d.]+[×%]", "", paragraph)

    for name, block in publish(made_up()).items():
        assert list(form(block)) == list(form(blocks(PAGE)[name]))


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        ("--parts conv", {"conv"}),
        ("--parts layers --peers eager compiled cublas", {"upsample", "matmul", "overheads"}),
        ("--parts speed --shapes short", {"short", "quality"}),
        ("--parts models --models dac bigvgan", {"ready"}),
    ],
)
def test_a_subset_rewrites_only_its_complete_tables(publish, tmp_path, argv, expected):
    assert publish(made_up(*argv.split())).keys() == expected
    assert (tmp_path / report.CHART).exists() == ("long" in expected)


def test_a_second_run_adds_to_the_first(publish):
    publish(made_up("--parts", "matmul"))
    written = publish(made_up("--parts", "upsample", "--widths", "96"), partial=True)
    assert written.keys() == {"matmul", "upsample"}
    assert results.ABSENT in written["upsample"]


def test_the_first_figure_counts():
    failure = results.Result(results.PEAK, "out of memory", failed=True)
    figures = results.Figures.of([failure, *(results.Result(results.PEAK, each) for each in (1.0, 2.0)), failure])
    assert figures.number(results.PEAK) == 1.0


@pytest.mark.parametrize("reason", ["its process died", turns.OUT_OF_TIME])
def test_a_job_that_does_not_finish(publish, monkeypatch, reason):
    (job,) = (job for job in planned() if job.name == f"1200×768 d3, {layer_jobs.FUSED_GRAPH}")
    monkeypatch.setattr(turns, "run", lambda jobs, seconds: (turns.Unfinished(each.name, reason) for each in jobs))
    others = [each for each in made_up("--parts", "conv", "matmul") if each.key not in job.owes]
    written = publish([*others, *(each for each in report.run([job], 1) if isinstance(each, results.Result))])
    if reason == turns.OUT_OF_TIME:
        assert written.keys() == {"matmul"}
    else:
        assert written["conv"].count(f"| failed: {reason} |") == 1
        assert "- over the two fused peers at worst; 1.20× over CUTLASS" in written["conv"]


@pytest.mark.parametrize("text", ["", "<!-- end a --><!-- begin a -->", "<!-- begin a --><!-- end a -->" * 2])
def test_markers_must_pair_up(text):
    with pytest.raises(ValueError, match="once each"):
        page.rewritten(text, {"a": "table"})
