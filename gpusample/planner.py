"""Turns a call into a list of launches. Both GPU backends run what it plans."""

from __future__ import annotations

from typing import NamedTuple

from .arguments import (
    MARK_PLACES,
    MARKS_HEAD,
    MAXIMA_AT,
    PACK,
    PREPARE_WORKGROUP,
    SCOUTED_HEAD,
    Option,
    Scalars,
)
from .arrays import FLOAT_TYPES
from .backends.base import Gpu, Kernel, Launch
from .calls import Action, Call, Expansion, Vocabulary
from .features import PENALTIES, RESCORING, SEARCHES, TALLIED, Features
from .limits import MAX_DRAFT, MAX_LOGPROBS
from .records import bitmap_words, round_up
from .result import Fields

_BUSY_THREADS = 1 << 16  # enough of prepare's threads to fill a large GPU
_MOST_CHUNKS = 8192  # more would slow finish down
_WIDE_ROW, _NARROW_ROW = (512, 2048), (256, 1024)  # a workgroup that finishes a row, and its candidates
_FEW_ROWS = 32
_MOST_SCOUTS = 64  # more would only queue behind the rows
_MANY_CANDIDATES = 256  # for more, a maximum for each pack saves finish more than it costs prepare
_MOST_LOOSE = 1 << 14
_SPARE_LOOSE = 512  # for biases and stop tokens
_LOOP_BOUND_VOCABULARY = 1 << 18  # above it, lavapipe's loop limit calls for the widest workgroup

_RARE_RULES = Option.MASK_BYTES | Option.RESCORED
_RARE = Option.SORTED | _RARE_RULES
_UNUSUAL = _RARE | Option.MEASURED | Option.DRAFT_PROBS
_BEYOND_TOKENS = _UNUSUAL | Option.SUMMARY | Option.SCOUTED
# What each of a kernel's trimmed twins leaves out, by its name, `full` and `race`. The smallest comes first.
_TWINS_LACK = {
    ("finish", 0, 0): (
        _BEYOND_TOKENS | Option.RACE | Option.PACK_MAXIMA,
        _BEYOND_TOKENS | Option.RACE,
        _BEYOND_TOKENS | Option.PACK_MAXIMA,
    ),
    ("finish", 1, 0): (
        _BEYOND_TOKENS | Option.RACE,
        _UNUSUAL | Option.RACE,
        _UNUSUAL,
        _RARE | Option.RACE,
    ),
    ("prepare", 0, 0): (Option.PACK_MAXIMA,),
    ("prepare", 1, 0): (_RARE_RULES | Option.LOGPROBS, _RARE_RULES),
}
# prepare's twins need fewer registers, and more groups hide the wait for a row's record.
_RESIDENT_TWINS = {"prepare": 7}


class Rows(NamedTuple):
    """Some of a call's rows, and what the planner must know about their sequences."""

    first: int
    size: int
    total: int
    features: Features
    longest: int  # history


class Planner:
    """Picks the kernel variants that suit a device and a vocabulary."""

    def __init__(self, device: Gpu, vocabulary: Vocabulary, plan: str) -> None:
        limits, vocab_size = device.limits, vocabulary.size
        self.limits, self.vocabulary, self._plan = limits, vocabulary, plan
        self.crowd = device.multiprocessors  # more rows than this cannot all finish at once
        self.overlaps_launches = device.overlaps_launches
        self._trims = device.info.kind != "software"  # there, compiling a twin costs more than it saves
        roomy = limits.shared_bytes >= 32 << 10
        self.capacity = 2048 if roomy else 1024
        self._widest = min(limits.workgroup, 1024)
        self._row = _WIDE_ROW if roomy and limits.workgroup >= _WIDE_ROW[0] else _NARROW_ROW
        if device.info.kind == "software" and vocab_size > _LOOP_BOUND_VOCABULARY and roomy:
            self._row = self._widest, 1024
        self.mark = Kernel("mark", self._row[0])
        self.merge = Kernel("merge", self.capacity // PACK, self.capacity, resident_groups=8)
        self.expand = Kernel("expand", 128, full=1)
        self.commit = Kernel("push", 128)
        self.edit = Kernel("push", self._widest)

    def sorts(self, call: Call, rows: Rows, frugal: bool) -> bool:
        """Sorting a few rows beats selecting more candidates than fit in shared memory."""
        if self._plan != "auto":
            return self._plan == "sort"
        overflows = min(rows.features.candidates, self.vocabulary.size) > self._row[1] * 3 // 4
        return overflows and rows.total <= _FEW_ROWS and call.positions == 1 and not frugal

    def prepare(self, dtype: int, full: bool, race: bool) -> Kernel:
        return Kernel(
            "prepare",
            PREPARE_WORKGROUP,
            dtype=dtype,
            full=int(full),
            race=int(race),
            resident_groups=5 if full else 6,
        )

    def sort_tiles(self, full: bool) -> Kernel:
        return Kernel("sort_tiles", self.capacity // PACK, self.capacity, full=int(full), resident_groups=4)

    def per_row(self, name: str, full: bool, crowded: bool) -> Kernel:
        """A smaller workgroup is slower by itself, but two share a multiprocessor."""
        if crowded and self._row == _WIDE_ROW:
            return Kernel(name, *_NARROW_ROW, full=int(full), resident_groups=2)
        return Kernel(name, *self._row, full=int(full))

    def trimmed(self, kernel: Kernel, options: int) -> Kernel:
        """Code that a launch never runs still costs it branches, registers and room in the cache."""
        return next((twin for twin in self._twins(kernel) if not options & twin.absent), kernel)

    def _twins(self, kernel: Kernel) -> list[Kernel]:
        lacks = _TWINS_LACK.get((kernel.name, kernel.full, kernel.race), ()) if self._trims else ()
        resident = _RESIDENT_TWINS.get(kernel.name, kernel.resident_groups)
        return [kernel._replace(absent=int(options), resident_groups=resident) for options in lacks]

    def every_kernel(self) -> list[Kernel]:
        sort, race = self._plan != "select", self._plan != "sort"
        kernels = [self.mark, self.expand, self.commit, self.edit, *[self.merge] * sort]
        for full in (False, True):
            crowds = (False, True) if self.crowd else (False,)
            kernels += [
                self.per_row(name, full, crowded) for name in ("finish", "logprobs") for crowded in crowds
            ]
            kernels += [self.sort_tiles(full)] * sort
            kernels += [self.prepare(dtype, full, races) for dtype in range(3) for races in {False, race}]
        always = Option.SORTED if self._plan == "sort" else 0
        kernels += [twin for kernel in kernels for twin in self._twins(kernel) if not always & twin.absent]
        return list(dict.fromkeys(kernels))


class Placement(NamedTuple):
    """Where a piece's share of an input lies in the buffer bound for it."""

    at: int
    stride: int


class Plan:
    """A call's scratch layout, from which the launches for any piece of its rows follow."""

    def __init__(self, kernels: Planner, call: Call, some: Rows, *, frugal: bool) -> None:
        """`frugal` says that memory is limited."""
        features, longest, rows = some.features, some.longest, some.total
        vocabulary, sort = kernels.vocabulary, kernels.sorts(call, some, frugal)
        self._call, self._features, self._kernels = call, features, kernels
        self._scalars = Scalars(vocabulary.size, vocabulary.start, call.positions, action=call.action)
        self.draws = call.action in (Action.DRAW, Action.VERIFY)
        self.fields = Fields.of(rows, call.positions, features.top_n if self.draws else -1)
        self.row_words = 0  # of scratch, per sequence
        if self.draws:
            self._sort = sort
            self._measured = call.expansion == Expansion.PROBS or "draft_probs" in call.inputs
            self._race = features.race and not (sort or self._measured or call.expansion)
            self._raw = "raw" in features.logprob_modes
            self._full = bool(features.scoring or "mask" in call.inputs)
            self._scouts = (
                self._raw and not kernels.overlaps_launches and rows * call.positions <= _MOST_SCOUTS
            )
            self._searched = longest + MAX_DRAFT if features.scoring & SEARCHES else 0
            self._marks = bool(self._searched or (features.scoring & PENALTIES and call.positions > 1))
            counted = longest if features.scoring & PENALTIES else 0
            loose = min(counted + _SPARE_LOOSE, vocabulary.size, _MOST_LOOSE)
            self._loose = round_up(loose, PREPARE_WORKGROUP) if features.scoring & TALLIED and not sort else 0
            self._lay_out_scratch(vocabulary.size, rows * call.positions)

    def _chunk_shift(self, vocab_size: int, draws: int) -> int:
        """Small chunks give prepare more threads and finish tighter bounds; large ones, less traffic."""
        shift = 2
        while not self._raw and shift < (3 if self._race else 4):
            halved = vocab_size // PACK >> shift + 1
            plenty = shift == 2 and halved * draws >= 4 * _BUSY_THREADS
            if halved < 8 * self._features.candidates or not (plenty or halved >= _MOST_CHUNKS // 2):
                break
            shift += 1
        return shift

    def _lay_out_scratch(self, vocab_size: int, draws: int) -> None:
        shift = self._chunk_shift(vocab_size, draws)
        chunks = round_up(-(-vocab_size // (PACK << shift)), 16)
        marked = min(vocab_size, self._searched + self._features.bad_words + 2 * MAX_DRAFT)
        sorted_words = 2 * round_up(vocab_size, self._kernels.capacity) * self._sort
        sizes = {
            "nans_at": -(-chunks // PREPARE_WORKGROUP),
            "raw_at": 2 * chunks * self._raw + (SCOUTED_HEAD + 2 * MAX_LOGPROBS) * self._scouts,
            "marks_at": (bitmap_words(vocab_size) + MARKS_HEAD + (2 << marked.bit_length())) * self._marks,
            "sorted_at": sorted_words,
            "merged_at": sorted_words,
        }
        self._pack_maxima = (
            shift == 2
            and self._features.candidates > _MANY_CANDIDATES
            and not (self._full or self._raw or self._race or self._sort)
        )
        each = 5 if self._pack_maxima else 3 if self._race else 2 if self._sort else 1
        offsets, end = {}, MAXIMA_AT + (chunks + self._loose) * each
        for name, size in sizes.items():
            offsets[name], end = end, end + round_up(size, 4)
        stride = round_up(end, 32)
        self._scalars = self._scalars._replace(
            chunks=chunks, chunk_shift=shift, most_loose=self._loose, scratch_stride=stride, **offsets
        )
        self.row_words = stride * self._call.positions

    def launches(
        self, first_row: int, rows: int, blocks_at: int, placements: dict[str, Placement]
    ) -> list[Launch]:
        inputs, fields = self._call.inputs, self.fields
        tokens = inputs.get("tokens")
        scalars = self._scalars._replace(
            options=Option.WIDE_TOKENS if tokens and tokens.dtype == "int64" else 0,
            tokens_width=tokens.width if tokens else 0,
            blocks_at=blocks_at,
            first_row=first_row,
            status_at=fields.status,
            counts_at=fields.counts,
            logprobs_at=fields.logprobs,
            top_n=max(fields.top_n, 0),
            **{f"{name}_at": placement.at for name, placement in placements.items()},
            **{f"{name}_stride": placement.stride for name, placement in placements.items()},
        )
        if self.draws:
            return self._draw_launches(scalars, rows)
        return [Launch(self._kernels.edit, (1, rows, 1), scalars)]

    def _draw_launches(self, scalars: Scalars, rows: int) -> list[Launch]:
        call, features, kernels = self._call, self._features, self._kernels
        mask, dtype = call.inputs.get("mask"), FLOAT_TYPES.index(call.inputs["logits"].dtype)
        full, processed = self._full, "processed" in features.logprob_modes
        # What scores the row again must do so before the history changes.
        fused = call.action == Action.DRAW and not (call.push and (processed or call.expansion))
        conditions = {
            Option.RACE: self._race,
            Option.MASK_WORDS: mask and mask.dtype != "bool",
            Option.MASK_BYTES: mask and mask.dtype == "bool",
            Option.DRAFT_PROBS: "draft_probs" in call.inputs,
            Option.PUBLISH: fused,
            Option.PUSH: call.push,
            Option.MEASURED: self._measured,
            Option.SORTED: self._sort,
            Option.SUMMARY: not fused or features.logprob_modes or call.expansion,
            Option.LOGPROBS: features.logprob_modes,
            Option.PACK_MAXIMA: self._pack_maxima,
            Option.RESCORED: features.scoring & RESCORING,
            Option.SCOUTED: self._scouts,
            Option.SCORES: call.expansion == Expansion.SCORES,
        }
        options = (
            scalars.options
            | dtype * Option.FLOAT16
            | sum(bit for bit, wanted in conditions.items() if wanted)
        )
        scalars = scalars._replace(options=options)
        launches = []

        def launch(kernel: Kernel, groups: int, **changes: int) -> None:
            grid = groups, rows, call.positions
            launches.append(Launch(kernels.trimmed(kernel, options), grid, scalars._replace(**changes)))

        if self._marks:
            groups = max(1, -(-self._searched // (MARK_PLACES * kernels.mark.workgroup_size)))
            # Workgroups cannot wait for each other, so several need a launch between clearing and marking.
            for phase in (Option.CLEAR | Option.SEARCH,) if groups == 1 else (Option.CLEAR, Option.SEARCH):
                launch(kernels.mark, groups, options=options | phase)
        threads = scalars.chunks + self._loose
        idle = threads * rows * call.positions <= _BUSY_THREADS  # then loose tokens get threads of their own
        groups = -(-(threads if idle else scalars.chunks) // PREPARE_WORKGROUP)
        launch(kernels.prepare(dtype, full or self._raw, self._race), groups)
        if self._sort:
            tiles, run_length = -(-scalars.vocab // kernels.capacity), kernels.capacity
            launch(kernels.sort_tiles(full), tiles)
            while run_length < scalars.vocab:
                launch(kernels.merge, tiles, run_length=run_length)
                scalars = scalars._replace(sorted_at=scalars.merged_at, merged_at=scalars.sorted_at)
                run_length *= 2
        few_candidates = features.candidates <= _NARROW_ROW[1] // 4 and not self._race
        crowded = few_candidates and 0 < kernels.crowd < rows * call.positions
        # The lean finish has neither the scout nor the test against draft_probs.
        finish = kernels.per_row("finish", full or self._scouts or "draft_probs" in call.inputs, crowded)
        launch(finish, 1 + self._scouts, run_length=kernels.capacity)
        if features.logprob_modes:
            launch(kernels.per_row("logprobs", full and processed, crowded), 1)
        if call.expansion:
            launch(kernels.expand, -(-scalars.vocab // (PACK * kernels.expand.workgroup_size)))
        if not fused:
            launches.append(Launch(kernels.commit, (1, rows, 1), scalars))
        return launches
