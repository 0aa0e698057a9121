"""The benchmark's inputs, checks, verdicts and reports, and its timers at tiny sizes."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import require

import gpusample as gs

torch = pytest.importorskip("torch")
pytest.importorskip("matplotlib")

from benchmarks import cuda, graphs, head, inputs, peers, report, run, runtimes, score, server_step, vulkan  # noqa: E402
from benchmarks.__main__ import main  # noqa: E402
from benchmarks.engines import transformers as transformers_engine  # noqa: E402
from benchmarks.grid import Selection  # noqa: E402
from benchmarks.results import FLOOR, OURS, Record, Results, Task  # noqa: E402
from benchmarks.rig import Rig, WrongTokensError  # noqa: E402
from benchmarks.targets import verdicts  # noqa: E402
from benchmarks.workloads import BASIC, ROWS, VOCABULARY, WORKLOADS, Cell  # noqa: E402

SMALL = 2048


def empty_results(vocab=VOCABULARY):
    return Results({"command": "test", "vocab": vocab, "rows": ROWS, "devices": {"cuda": "Card (1.0)"}})


def results_of(*measurements):
    results = empty_results()
    for task, who, value in measurements:
        results.add(Record(task, who, "", value, None if value else "it broke"))
    return results


def gpu(workload, rows=1, backend="cuda", **cell):
    return Task("gpu", backend, Cell(workload, rows, **cell))


def test_real_rows_are_widened_from_their_own_tail(real_rows):
    wide = inputs.logit_sets(8, "float32", "real", 50_257)[0].cpu().numpy()
    real = real_rows[:8].astype(np.float32)
    assert np.std(wide[:, :49_152] - real) == pytest.approx(0.003, rel=0.05)
    assert (wide[:, 49_152:].max(axis=1) < np.quantile(real, 0.9, axis=1) + 0.02).all()


def test_a_row_is_the_same_at_every_batch_size_and_sets_differ():
    ones, large = (inputs.logit_sets(rows, "float32", "real", SMALL) for rows in (1, 256))
    assert torch.equal(torch.cat(ones), large[0][:64])
    assert len(large) == 2
    assert (large[0][0] - large[1][0]).abs().max() > 1


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_batch_has_room_for_its_calls_and_matches_the_reference(workload):
    cell = Cell(workload, 8, "bfloat16", vocab=SMALL)
    with Rig(cell, "cpu") as rig:
        rig.pin(calls=2)
        for arguments in inputs.argument_sets(cell)[:2]:
            assert len(rig.call(arguments).tolist()) == 8
        rig.check(calls=2)


def test_the_check_notices_wrong_and_missing_tokens():
    cell = Cell("chat", 1, vocab=SMALL)
    with Rig(cell, "cpu") as rig:
        (token,) = rig.call(inputs.argument_sets(cell)[0]).tolist()
        with pytest.raises(WrongTokensError, match="1 tokens after 2 calls"):
            rig.check(calls=2)
        rig.rewind(1)
        rig.sampler.accept(rig.sequences, [token ^ 1])
        with pytest.raises(WrongTokensError, match="CPU reference"):
            rig.check(calls=1)


@pytest.mark.parametrize("workload", BASIC)
@pytest.mark.parametrize("peer", peers.installed())
def test_peers_draw_from_our_distribution_and_keep_their_input(peer, workload):
    if peer != "PyTorch":
        require("cuda")
    cell = Cell(workload, 2000, vocab=SMALL)
    row = torch.randn(SMALL, generator=torch.Generator().manual_seed(1)) * 3
    logits = row.repeat(cell.rows, 1).to(inputs.home())
    expected = gs.probs(row.numpy(), cell.spec.params[0], backend="cpu")[0]
    torch.manual_seed(0)
    for route in peers.routes(peer, cell).values():
        tokens = route(inputs.Arguments(logits)).flatten().cpu().numpy()
        assert (expected[tokens] > 0).all()
        assert np.abs(np.bincount(tokens, minlength=SMALL) / cell.rows - expected).max() < 0.05
        assert torch.equal(logits[-1].cpu(), row)


def test_a_selection_brings_the_cells_that_judge_it():
    tasks = Selection(["verify"], rows=[8], dtypes=["float32"]).tasks()
    assert tasks == [gpu("chat", 40), gpu("verify", 8)]


def test_verdicts_follow_the_fastest_peer_the_limit_and_our_own_times():
    chat = gpu("chat", 64)
    results = results_of(
        (chat, OURS, 21),
        (chat, "FlashInfer", 100),
        (chat, "vLLM", 200),
        (chat, FLOOR, 20),
        (gpu("chat", 64, "vulkan"), OURS, 35),
        (gpu("penalties", 64), OURS, 27),
        (gpu("chat", 64, inputs="equal"), OURS, 118),
        (gpu("chat", 64, inputs="equal"), "FlashInfer", 117),
        (gpu("chat", 320), OURS, 100),
        (gpu("verify", 64), OURS, 131),
        (gpu("nucleus", 64), OURS, 30),
        (gpu("flat", 64), OURS, None),
    )
    found = verdicts(results)
    assert [v.outcome for v in found] == ["goal", "FAILS", "holds", "FAILS", "holds", "not judged", "FAILS"]
    assert [v.must for v in found[:5]] == pytest.approx([25, 34.5, 27.3, 117, 132])
    assert found[0].goal == pytest.approx(22)


def test_a_slow_row_is_judged_by_chat_alone_and_among_it():
    tasks = Selection(["one-typical"], dtypes=["float32"]).tasks()
    assert tasks == [gpu("chat", 64), gpu("typical"), gpu("one-typical", 64)]
    results = results_of(*zip([*tasks, gpu("chat")], [OURS] * 4, [20, 40, 61, 7], strict=True))
    assert [(v.must, v.outcome) for v in verdicts(results)[1:3]] == [(42, "holds"), (60, "FAILS")]


def test_behind_the_head_a_call_gets_the_cells_logits():
    cell = Cell("chat", 8, "bfloat16", vocab=SMALL)
    with Rig(cell, "cpu") as rig:
        head.behind_the_head(rig.call, cell)(inputs.argument_sets(cell)[0])
        rig.check(calls=1)


def test_a_saved_whole_grid_renders_without_pytorch(tmp_path):
    results = empty_results()
    for task in Selection().tasks():
        results.add(Record(task, OURS, "", 50.0 if task == gpu("greedy") else 10.0))
        results.add(Record(task, "vLLM", "route", 40.0))
    results.save(tmp_path / "saved.json")
    assert Results.load(tmp_path / "saved.json").records == results.records
    script = "import sys, runpy; sys.modules['torch'] = None; runpy.run_module('benchmarks', {}, '__main__')"
    options = ["--render", tmp_path / "saved.json", "--out", tmp_path]
    subprocess.run([sys.executable, "-c", script, *options], cwd=Path(__file__).parents[2], check=True)
    page, wins = (tmp_path / "results.md").read_text("utf-8").split("## Cells where a peer wins")
    assert "| greedy, real rows | float32: 1 | 0.80x | 1 row, float32: 50.0 µs against 40.0 for vLLM" in wins
    assert "| chat" not in wins
    assert "](chart.png)" in page
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_cell_that_raises_is_recorded_and_the_run_goes_on(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    measure = run.measure_ours
    monkeypatch.setattr(run, "measure_ours", lambda t: 1 / 0 if t.cell.workload == "chat" else measure(t))
    assert main(["--only", "cpu", "--dtypes", "float32", "--vocab", str(SMALL), "--out", str(tmp_path)]) == 1
    results = Results.load(tmp_path / "results.json")
    chat, nucleus = results.tasks()
    assert [(record.task, record.error) for record in results.errors()] == [
        (chat, "ZeroDivisionError: division by zero")
    ]
    assert results.speedup(nucleus) > 0


@pytest.mark.parametrize(
    "case", [*server_step.CASES["cuda"], *server_step.CASES["vulkan"]], ids=lambda case: case.title
)
def test_a_servers_step_is_timed_and_judged(case, monkeypatch):
    monkeypatch.setattr(server_step, "PROMPT", 70)
    monkeypatch.setattr(server_step, "LONG_PROMPT", 200)
    case = case._replace(times=case.times and 1e-9, plus=case.plus and 1e-9)
    *_, line = server_step.table("cpu", (case,), SMALL, calls=1)
    assert line.startswith(f"| {case.title} | {case.rows} | ")
    assert line.endswith("| missed |")


def test_generate_is_timed_both_ways():
    sizes = {"vocab_size": 300, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    model = transformers_engine.random_model(transformers_engine.QWEN3_0_6B | sizes)
    arguments = ["--ways", "stock", "eager", "--rows", "2", "--prompt", "4", "--tokens", "3", "--turns", "1"]
    _, _, stock, eager = transformers_engine.table(model, transformers_engine.parser().parse_args(arguments))
    assert stock.startswith("| transformers | 2 | ")
    assert eager.startswith("| `patch`, with `graph=False` | 2 | ")
    assert "generate" not in vars(model)


def test_score_is_checked_against_the_sort_and_timed(monkeypatch):
    assert score.line(4, "float32", SMALL).startswith("| float32 | 4 | ")
    monkeypatch.setattr(score, "ours", lambda logits, tokens: (logits.log_softmax(-1).amax(-1) - 0.1, None))
    with pytest.raises(WrongTokensError):
        score.line(4, "float32", SMALL)


def test_borrowed_peers_are_labelled(tmp_path):
    task = Task("wall", "cpu", Cell("chat", 1, vocab=SMALL))
    saved = results_of((task, OURS, 1.0), (task, "transformers", 123.0))
    saved.about["date"] = "then"
    saved.save(tmp_path / "saved.json")
    options = ["--only", "cpu,chat", "--vocab", str(SMALL), "--peers-from", str(tmp_path / "saved.json")]
    assert main([*options, "--out", str(tmp_path)]) == 0
    results = Results.load(tmp_path / "results.json")
    assert results.fastest_peer(task).value == 123
    assert results.value(task) > 1
    assert "FOR TUNING ONLY" in report.markdown(results)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--only", "chatt"], "'chatt' is not one of"),
        (["--rows", "0"], "positive numbers"),
        (["--only", "mixed", "--rows", "1"], "no cell matches"),
        (["--render", "missing.json"], "not a saved run"),
    ],
)
def test_bad_options_are_refused_by_cause(options, cause, capsys):
    with pytest.raises(SystemExit):
        main(options)
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("workload", ["chat", "penalties"])
def test_gpu_timers_run_and_check(gpu_backend, workload):
    if gpu_backend == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA here")
    if require(gpu_backend).info.runtime == "direct":
        pytest.skip("these timers keep the logits in Kompute's tensors")
    for measure in ("gpu", "wall", "after-head")[: 2 + (gpu_backend == "cuda")]:
        assert run.measure_ours(Task(measure, gpu_backend, Cell(workload, 1, vocab=SMALL))) > 0


@pytest.mark.long
@pytest.mark.kompute
def test_the_vulkan_runtimes_are_compared(monkeypatch, capsys):
    small = {name: case for name, case in runtimes.CASES.items() if "151,936" not in name}
    monkeypatch.setattr(runtimes, "CASES", small)
    monkeypatch.setattr("sys.argv", ["runtimes", "--seconds", "0"])
    runtimes.main()
    rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines()[-len(small) :]]
    assert [row[0].strip() for row in rows] == list(small)
    assert all(float(cell) > 0 for row in rows for cell in row[1:])


@pytest.mark.kompute
def test_the_vulkan_floors_run():
    require("vulkan")
    assert vulkan.wall_empty_dispatch() > 0
    assert vulkan.wall_bare_upload(vocab=SMALL) > 0


@pytest.mark.gpu
def test_timing_goes_on_after_a_failed_capture():
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA here")
    words = [torch.ones(4, device="cuda")]
    with pytest.raises(RuntimeError):
        graphs.graph_time(lambda word: word.sum().item(), words, 8)
    assert graphs.graph_time(torch.rand_like, words, 8) > 0
    assert cuda.time_one_read(256, vocab=32_000) > cuda.time_empty_launch()
