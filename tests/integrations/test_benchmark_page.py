"""The benchmark's page, from the published run and from made-up whole, partial and failing ones."""

import re
import sys
from pathlib import Path

import pytest

from benchmarks.__main__ import main
from benchmarks.grid import BACKENDS, SECTIONS, Selection
from benchmarks.report import markdown
from benchmarks.results import OURS, Record, Results, Task
from benchmarks.summary import summary
from benchmarks.workloads import ROWS, VOCABULARY, WORKLOADS, Cell

ROOT = Path(__file__).parents[2]
PUBLISHED = ROOT / "docs/benchmark"
WINS = "Cells where a peer wins"


def run_of(records, rows=ROWS, **about):
    about = {"command": "test", "vocab": VOCABULARY, "rows": rows, "devices": {"cuda": "Card"}, **about}
    results = Results(about)
    for record in records:
        results.add(record)
    return results


def page_of(selection, ours=lambda task: 10.0, peer=None):
    records = [Record(task, OURS, "", ours(task)) for task in selection.tasks()]
    records += [Record(task, "vLLM", "route", peer) for task in selection.tasks() if peer]
    return markdown(run_of(records, selection.rows))


def table_under(page, heading):
    """Each line's entries by its first, less a workload's description. The header is under ''."""
    (section,) = [part for part in re.split(r"^#+ ", page, flags=re.M) if heading in part.split("\n")[0]]
    lines = [
        [entry.strip() for entry in line.split("|")[1:-1]] for line in re.findall(r"^\| .*", section, re.M)
    ]
    assert len({len(line) for line in lines}) == 1
    return {re.sub(r"\*\*(.*?)\*\*.*", r"\1", first): rest for first, *rest in lines}


def test_the_published_page_is_short_and_rendered_from_its_json():
    page = (PUBLISHED / "results.md").read_text("utf-8")
    results = Results.load(PUBLISHED / "results.json")
    assert page == markdown(results, with_chart=True)
    assert f"gpusample {results.about['versions']['gpusample']}, measured on {results.about['date']}" in page
    assert len(page.splitlines()) < 170  # even with every section of the grid
    assert not re.search(r"\b(must|goal)s?\b", page, re.I)
    assert "Musts: " in summary(results)


def test_links_into_the_published_page_find_their_headings():
    headings = re.findall(r"^#+ (.*)", (PUBLISHED / "results.md").read_text("utf-8"), re.M)
    anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        assert set(re.findall(r"results\.md#([\w-]+)", path.read_text("utf-8"))) <= anchors, path


def test_every_published_cell_that_a_peer_wins_is_listed():
    results = Results.load(PUBLISHED / "results.json")
    lost = {
        record.task
        for record in results.records
        if record.who not in (OURS, "floor") and record.value and record.value < results.value(record.task)
    }
    page = markdown(results)
    listed = [sizes for name, (sizes, *_) in table_under(page, WINS).items() if name]
    assert len(re.findall(r"\b\d+\b", " ".join(listed))) == len(lost)
    assert f"faster in {len(lost)} of the" in page


def test_each_question_shows_its_own_cells():
    def task(measure, workload, rows=1, backend="cuda", **cell):
        return Task(measure, backend, Cell(workload, rows, **cell))

    marked = {
        task("gpu", "flat", 8): 11,
        task("gpu", "chat", 64, dtype="bfloat16"): 12,
        task("gpu", "nucleus", 1, "vulkan"): 13,
        task("gpu", "chat", vocab=32_000): 14,
        task("gpu", "eta", 256): 15,
        task("gpu", "one-eta", 64): 16,
        task("gpu", "tree", 8): 17,
        task("after-head", "plain", 64, dtype="bfloat16"): 18,
        task("from-numpy", "chat", 1, "vulkan"): 19,
        task("cold", "penalties", 1, "vulkan"): 20,
        task("scratch", "k256-select", 8, "vulkan", dtype="bfloat16"): 2100,
    }
    page = page_of(Selection(), lambda task: marked.get(task, 10))

    def entry(heading, line, column):
        table = table_under(page, heading)
        return table[line][table[""].index(column)]

    assert entry("my settings", "flat", "8 rows") == "11.0"
    assert entry("another type", "bfloat16", "chat, 64 rows") == "12.0"
    assert entry("another type", "Vulkan", "nucleus, 1 row") == "13.0"
    assert entry("another type", "vocabulary 32,000", "chat, 1 row") == "14.0"
    assert table_under(page, "cost")["eta"] == ["10.0", "10.0", "10.0", "15.0", "16.0"]
    assert entry("cost", "eta", "1 row among 63 of chat") == "16.0"
    assert table_under(page, "cost")["tree"] == ["10.0", "17.0", "", "", ""]
    assert entry("model's head", "plain", "64 rows") == "18.0"
    assert entry("from Python", "Vulkan from NumPy, chat", "1 row") == "19.0"
    assert entry("first token", "Vulkan", "Then penalties") == "20.0"
    assert entry("much memory", "Bytes of scratch", "8 rows") == "2,100"
    assert len(page.splitlines()) < 160


def test_the_lead_is_over_the_fastest_route_of_any_peer():
    chat = Task("gpu", "cuda", Cell("chat", 1))
    times = [(OURS, "", 10), ("vLLM", "", 50), ("FlashInfer", "a", 90), ("FlashInfer", "b", 30)]
    page = markdown(run_of(Record(chat, *time) for time in times))
    assert table_under(page, "my settings") == {
        "": ["1 row", "Fastest peer"],
        "chat": ["10.0 (3.0x)", "FlashInfer"],
    }
    assert "A peer is faster in 0 of the 1 cells" in page


def test_wins_are_grouped_with_their_sizes_and_their_worst_cell():
    slow = {
        Task("gpu", "cuda", Cell("plain", 1)): 50,
        Task("gpu", "cuda", Cell("plain", 256)): 41,
        Task("gpu", "cuda", Cell("plain", 8, "bfloat16")): 80,
        Task("gpu", "cuda", Cell("plain", 8, inputs="normal")): 50,
        Task("gpu", "cuda", Cell("chat", 64, "bfloat16", vocab=32_000)): 50,
        Task("after-head", "cuda", Cell("plain", 1, "bfloat16")): 50,
        Task("wall", "cpu", Cell("chat", 1)): 160,
    }
    wins = table_under(page_of(Selection(), lambda task: slow.get(task, 10), peer=40), WINS)
    assert wins["plain, real rows"][2] == "8 rows, bfloat16: 80.0 µs against 40.0 for vLLM (route)"
    assert {name: line[:2] for name, line in wins.items() if name} == {
        "plain, real rows": ["float32: 1, 256; bfloat16: 8", "0.50x"],
        "plain, N(0, 2) rows": ["float32: 8", "0.80x"],
        "chat, real rows, vocabulary 32,000": ["bfloat16: 64", "0.80x"],
        "plain, real rows, behind a head": ["bfloat16: 1", "0.80x"],
        "chat, real rows, wall time, CPU": ["float32: 1", "0.25x"],
    }


@pytest.mark.parametrize(("ours", "peer", "wins"), [(-0.5, 3, 0), (0, 3, 0), (3, -0.5, 1), (3, 0, 1)])
def test_a_time_that_is_lost_in_the_heads_noise_has_a_winner_but_no_ratio(ours, peer, wins):
    task = Task("after-head", "cuda", Cell("greedy", 1, "bfloat16"))
    page = markdown(run_of([Record(task, OURS, "", ours), Record(task, "vLLM", "", peer)]))
    assert float(table_under(page, "model's head")["greedy"][0]) == ours
    assert f"faster in {wins} of the 1 cells" in page
    assert page.count("| greedy, real rows, behind a head |") == wins


@pytest.mark.parametrize("backend", BACKENDS)
def test_any_part_of_the_grid_renders_only_what_it_measured(backend):
    for only in [*SECTIONS, *WORKLOADS]:
        selection = Selection([only], rows=[1, 64], dtypes=["bfloat16", "float32"], backends=[backend])
        page = page_of(selection)
        questions = re.findall(r"^### (.*)", page, re.M)
        assert bool(questions) == bool(selection.tasks()), only
        for question in questions:
            assert all("10.0" in line for name, line in table_under(page, question).items() if name)
        assert "Fastest peer" not in page
        assert "No cell was compared with a peer." in page


def test_a_run_on_one_backend_and_type_says_which():
    page = page_of(Selection(["chat"], rows=[3], dtypes=["bfloat16"], backends=["vulkan"]))
    assert "µs a step: Vulkan, bfloat16, real rows, vocabulary 151,936." in page
    assert table_under(page, "my settings") == {"": ["3 rows"], "chat": ["10.0"]}
    assert page.count("###") == 1


def test_errors_and_gaps_come_before_the_figures():
    one, eight, hidden = (Task("gpu", "cuda", Cell("chat", rows)) for rows in (1, 8, 40))
    records = [
        Record(one, OURS, "", 10),
        Record(one, "vLLM", "route", None, "a | b"),
        Record(eight, OURS, "", None, "it broke"),
        Record(hidden, OURS, "", None, "it broke"),
    ]
    page = markdown(run_of(records, unavailable={"vulkan": "no driver"}, not_run=7))
    top = page.split("## GPU time")[0]
    assert table_under(top, "Errors") == {
        "Who": ["Error", "Cells", "The first"],
        "vLLM (route)": ["a / b", "1", "cuda gpu chat x1 float32"],
        "gpusample": ["it broke", "2", "cuda gpu chat x8 float32"],
    }
    for note in ("vulkan did not run: no driver", "7 cells left", "that failed: 3", "Peers not timed"):
        assert note in top
    assert table_under(page, "my settings")["chat"] == ["10.0", "failed"]


def test_without_matplotlib_the_page_is_written_with_no_chart(tmp_path, monkeypatch):
    monkeypatch.delattr("benchmarks.chart", raising=False)
    monkeypatch.setitem(sys.modules, "benchmarks.chart", None)
    with pytest.raises(ImportError):
        main(["--render", str(PUBLISHED / "results.json"), "--out", str(tmp_path)])
    page = (tmp_path / "results.md").read_text("utf-8")
    assert "chat" in table_under(page, "my settings")
    assert "chart.png" not in page
