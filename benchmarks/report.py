"""A run as a short page for users. Its JSON has the full figures."""

from __future__ import annotations

from . import questions
from .results import Results, Task
from .tables import table
from .workloads import VOCABULARY

_METHOD = """\
- Times run from logits to token. Ours is the public `Sampler.step` or `verify`, history push included, and
  a few rows of each cell are first compared with the CPU reference. A peer pays for the temperature,
  softmax or copy that it needs, and its fastest route counts. Much of our lead is in needing no softmax.
- Real rows are 64 rows of SmolLM2-135M-Instruct's logits, widened with draws from their own lowest 90% (or
  cut), plus N(0, 0.003) noise.
- CUDA GPU time is the median replay of a graph of 64 calls (1 row), 16 (to 8 rows) or 8, per call, by
  events. Vulkan GPU time is the dispatches of 50 steps in one submission, by the host's clock, per step.
  Wall time is the median eager call, until the tokens are Python ints.
- Cache: batches of up to 8 rows rotate over 64 rows (39 MB of float32 at a vocabulary of 151,936), which a
  large L2 can hold, as it would hold logits that a model has just written. Larger batches rotate over at
  least 512 rows (311 MB; 156 MB of bfloat16). At the small vocabularies, part of that fits in L2 too.
- Histories are synthetic: ids under Zipf's law, with an earlier phrase of 3 to 12 tokens repeated every 64.
  They are rewound between replays. Masks are on the device, one a row, and allow a random 7 tokens in 8.
  Drafts are each position's best token, and `draft_probs` is its softmax at T 1.
- Start-up is timed in a fresh process, from NumPy logits. With the kernels on disk, it runs from `import
  gpusample`, the vendor's library having started. With empty caches, chat runs from `import gpusample` and
  includes the vendor's start; nucleus, penalties and logprobs then follow in that process, each timed alone.
"""
_AFTER_HEAD = """\
- Behind a head, each call follows a product with 1,024 bfloat16 weights a token, and a copy that writes its
  logits. The time of the same graph without the sampler is taken off.
"""


def caveats(results: Results) -> list[str]:
    """Why this run is not the whole, standard one."""
    about = results.about
    notes = [f"{backend} did not run: {reason}" for backend, reason in about.get("unavailable", {}).items()]
    if about.get("peers_from"):
        notes.append(f"FOR TUNING ONLY: the peers' times come from another run, {about['peers_from']}")
    if about["vocab"] != VOCABULARY:
        notes.append(f"The vocabulary is {about['vocab']:,}, not the usual {VOCABULARY:,}")
    if about.get("not_run"):
        notes.append(f"The run ended with {about['not_run']} cells left")
    if errors := results.errors():
        notes.append(f"Measurements that failed: {len(errors)}")
    timed = {record.who for record in results.records if record.value is not None}
    missing = [peer for peer in ("FlashInfer", "vLLM", "PyTorch") if peer not in timed]
    if missing and any(task.backend == "cuda" for task in results.tasks("gpu")):
        notes.append(f"Peers not timed: {', '.join(missing)}")
    return notes


def _errors(results: Results) -> str:
    """A line for each cause, since one fault can fail hundreds of cells."""
    causes: dict[tuple[str, str], list[Task]] = {}
    for record in results.errors():
        causes.setdefault((record.name, str(record.error)), []).append(record.task)
    rows = ([*cause, str(len(tasks)), str(tasks[0])] for cause, tasks in causes.items())
    return table(["Who", "Error", "Cells", "The first"], rows)


def _chapter(title: str, *parts: str) -> list[str]:
    return [f"## {title}", *parts] if any(parts) else []


def markdown(results: Results, with_chart: bool = False) -> str:
    about = results.about
    versions = dict(about.get("versions", {}))
    ours = f"gpusample {versions.pop('gpusample', '(version unknown)')}"
    facts = [f"{backend}: {device}" for backend, device in about.get("devices", {}).items()]
    facts += [", ".join(f"{name} {version}" for name, version in versions.items())]
    compared = sum(results.value(t) is not None and bool(results.fastest_peer(t)) for t in results.tasks())
    tally = f"A peer is faster in {len(results.peer_wins())} of the {compared} cells where one was timed."
    parts = [
        "# Benchmark",
        f"{ours}, measured on {about.get('date', 'an unknown date')} by `{about['command']}`. "
        "Every figure is in [results.json](results.json)."
        + "\nA ratio such as (2.0x) is the fastest peer's time over ours: below 1, the peer wins."
        * bool(compared),
        "\n".join(f"- **{note}**" for note in caveats(results)),
        "![GPU time beside the fastest peer](chart.png)" * with_chart,
        *_chapter("Errors", _errors(results)),
        *_chapter("GPU time", *questions.gpu_time(results)),
        *_chapter(
            "Wall time, memory and start-up",
            questions.wall_time(results),
            questions.start_up(results),
            questions.memory(results),
        ),
        "## Cells where a peer wins",
        tally if compared else "No cell was compared with a peer.",
        questions.peer_wins(results),
        "## Method",
        "".join(f"- {fact}\n" for fact in facts if fact)
        + _METHOD
        + _AFTER_HEAD * bool(results.tasks("after-head")),
    ]
    return "\n\n".join(filter(None, parts))
