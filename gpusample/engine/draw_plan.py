"""Turns a call that takes logits into a scratch layout and a list of launches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ..backends.kernels import Kernel, Launch
from ..inputs.calls import Action, Call, Expansion
from ..layout import scratch
from ..layout.arguments import ONE_TYPE, SLOTS, Option
from ..layout.needs import AMENDING, BOUNDED, COUNTED, PENALTIES, RESCORING, RUNNING, SEARCHES, Needs, Route
from ..layout.results import Fields
from ..layout.scratch import FEW_CANDIDATES, LONG_PASS, MOST_SPLITS, PACK, PREPARE_WORKGROUP, SEARCHED_AT_ONCE
from ..layout.sizes import round_up
from ..limits import MAX_DRAFT
from .planner import Planner, result_scalars, token_options

_BUSY_THREADS = 1 << 16  # enough of prepare's threads to fill a large GPU
_MOST_CHUNKS = 8192  # more would slow the draw down
_FEW_ROWS = 8
_MOST_SURVEYS = 64  # more would only queue behind the rows
_SPLITTING_GROUPS = 2048  # in one launch: two waves on a large GPU
_MOST_FRUGAL_PARTS = 32
_MOST_TURNS = 64  # of a thread in a split pass
_FEWEST_GATHERED = 2048
_GUESSABLE_SHARE = 10  # the chunks' maxima tell where a top-k ends, up to one token in this many
_MOST_SINGLES = 1 << 14
_SPARE_SINGLES = 512  # for biases and stop tokens
_SCORING_ALONE = ("prepare", "sort_tiles", "logprobs", "kept")  # only rules or a race show them the history


class Rows(NamedTuple):
    """Some of a call's rows, and what the planner must know about their sequences."""

    first: int
    size: int
    total: int
    needs: Needs
    longest: int  # history


class DrawPlan:
    """A draw's scratch layout, from which the launches for any piece of its rows follow."""

    def __init__(self, planner: Planner, call: Call, rows: Rows, *, frugal: bool) -> None:
        """`frugal` says that memory is limited."""
        needs, size, device = rows.needs, planner.vocabulary.size, planner.device
        self._planner, self._call, self._needs = planner, call, needs
        self._fields = Fields.of(call, rows.total, size, needs.top_n, needs.id_n)
        draws, scores = rows.total * call.positions, call.action == Action.SCORE
        self._tree, self._depths = "parents" in call.inputs, scores and call.inputs["tokens"].width > 1
        self._imposes = scores or call.action == Action.VERIFY_BLOCK
        self._tests_drafts = "draft_probs" in call.inputs and not self._imposes
        self._measures = scores or call.keeps
        self._rare_stages = bool(needs.rare - AMENDING)
        overflows = min(needs.candidates, size) > planner.variants.most_candidates * 3 // 4
        may_gather = size // PACK > LONG_PASS and not (frugal or scores)
        self._gathers = overflows and may_gather and self._suits_gathering()
        self._sort = self._sorts(rows, overflows and not self._gathers, frugal)
        self._expects_general = overflows and not (self._sort or self._gathers)
        self._wants_total = call.expansion == Expansion.PROBS or self._tests_drafts or self._imposes
        self._rereads = bool(call.expansion or self._measures)
        self._race = Route.RACE in needs.routes and not (self._sort or self._wants_total or self._rereads)
        splits = self._splits()
        self._whole_rows = bool(splits) or self._expects_general
        self._raw = "raw" in needs.logprob_modes
        self._rules = bool(needs.scoring or "mask" in call.inputs)
        self._searched = rows.longest + MAX_DRAFT if needs.scoring & SEARCHES else 0
        self._penalises_drafts = bool(needs.scoring & PENALTIES and (call.positions > 1 or self._depths))
        searches = self._searched or self._penalises_drafts
        singles = min(
            (rows.longest if needs.scoring & PENALTIES else 0) + _SPARE_SINGLES, size, _MOST_SINGLES
        )
        shift = self._chunk_shift(draws)
        plain = not (self._rules or self._raw or self._race or self._sort)
        self._contents = scratch.Contents(
            chunk_shift=shift,
            most_singles=round_up(singles, PREPARE_WORKGROUP)
            if needs.scoring & COUNTED and not self._sort
            else 0,
            race=self._race,
            # For many candidates, they save the draw more than they cost prepare.
            pack_maxima=plain and shift == 2 and needs.candidates > FEW_CANDIDATES,
            raw_sums=self._raw,
            survey=self._raw and device.launches_beside and draws <= _MOST_SURVEYS,
            most_matches=min(size, self._searched + needs.bad_words + 2 * MAX_DRAFT) if searches else 0,
            sorted_ranks=round_up(size, planner.variants.tile) * self._sort,
            tree=self._tree,
            splits=splits,
            parts=self._parts(draws, frugal) if splits else 0,
            most_gathered=self._most_gathered() if self._whole_rows and may_gather else 0,
        )
        self._scratch = scratch.lay_out(size, self._contents)
        self.row_words = self._scratch["scratch_stride"] * call.positions  # of scratch, per sequence

    def _suits_gathering(self) -> bool:
        """`chain` must guess where the top-k ends, and its variant for that has no rare stages."""
        guessable = self._needs.candidates * _GUESSABLE_SHARE <= self._planner.vocabulary.size
        return guessable and not self._rare_stages

    def _sorts(self, rows: Rows, overflows: bool, frugal: bool) -> bool:
        """For a few rows, sorting beats the general kernel's selection."""
        planner = self._planner
        if planner.plan != "auto":
            return planner.plan == "sort"
        return overflows and rows.total <= _FEW_ROWS and self._call.positions == 1 and not frugal

    def _splits(self) -> int:
        """How many passes over whole rows are launched. A wrong guess costs only time."""
        if self._sort or self._planner.vocabulary.size <= self._planner.variants.most_candidates:
            return 0
        chains = (each for each in self._needs.long_passes if not (each.route == Route.RACE and self._race))
        wanted = max((each.with_total if self._wants_total else each.usually for each in chains), default=0)
        return min(wanted + self._gathers, MOST_SPLITS)

    def _parts(self, draws: int, frugal: bool) -> int:
        """How many workgroups split a row's long passes. Each part is read by one thread."""
        planner = self._planner
        turns = -(-planner.vocabulary.size // (PACK * scratch.LONG_PASS_WORKGROUP))
        filling = 3 if planner.device.info.kind == "software" else _SPLITTING_GROUPS // draws
        most = _MOST_FRUGAL_PARTS if frugal else planner.variants.row_threads
        return min(max(filling, -(-turns // _MOST_TURNS)), turns, most)

    def _most_gathered(self) -> int:
        """Room for a top-k and its bound's slack, unless that is so much of a row that it saves little."""
        wanted = 2 * self._needs.candidates
        return wanted if _FEWEST_GATHERED < wanted <= self._planner.vocabulary.size // 4 else _FEWEST_GATHERED

    def _chunk_shift(self, draws: int) -> int:
        """Small chunks give prepare more threads and the draw tighter bounds; large ones, less traffic."""
        shift = 2
        while not self._raw and shift < (3 if self._race else 4):
            halved = self._planner.vocabulary.size // PACK >> shift + 1
            plenty = shift == 2 and halved * draws >= 4 * _BUSY_THREADS
            if halved < 8 * self._needs.candidates or not (plenty or halved >= _MOST_CHUNKS // 2):
                break
            shift += 1
        return shift

    def _features(self) -> set[str]:
        inputs, needs = self._call.inputs, self._needs
        mask = inputs.get("mask")
        conditions = {
            "RULES": self._rules,
            "RARE_RULES": needs.scoring & RESCORING
            or self._penalises_drafts
            or (mask and mask.dtype == "bool"),
            "DRAFT_PROBS": self._tests_drafts,
            "PATHS": self._tree or self._depths,
            "MANY": Route.MANY in needs.routes,
            "RARE_STAGES": self._rare_stages,
            "WHOLE_ROWS": self._whole_rows,
            "GATHERED": self._gathers,
            "RACE": self._race,
            "RAW_SUMS": self._raw,
            ONE_TYPE[inputs["logits"].dtype]: True,
        }
        return {feature for feature, wanted in conditions.items() if wanted}

    def _options(self, publishes: bool) -> int:
        call, modes = self._call, self._needs.logprob_modes
        mask, dtype = call.inputs.get("mask"), call.inputs["logits"].dtype
        conditions = {
            Option.FLOAT16: dtype == "float16",
            Option.BFLOAT16: dtype == "bfloat16",
            Option.MASK_WORDS: mask and mask.dtype != "bool",
            Option.MASK_BYTES: mask and mask.dtype == "bool",
            Option.DRAFT_PROBS: self._tests_drafts,
            Option.RACE: self._race,
            Option.PACK_MAXIMA: self._contents.pack_maxima,
            Option.PUBLISH: publishes,
            Option.APPEND: call.append,
            Option.TOTAL: self._wants_total,
            Option.SUMMARY: not publishes or modes or self._rereads,
            Option.LOGPROBS: modes,
            Option.SCORES: call.expansion == Expansion.SCORES,
            Option.TREE: self._tree,
            Option.SCORING: call.action == Action.SCORE,
            Option.DEPTHS: self._depths,
        }
        return token_options(call) | sum(bit for bit, wanted in conditions.items() if wanted)

    def _shortcuts(self, features: set[str]) -> list[str]:
        """The kernels that draw ahead of the general one. The race takes longer, so it starts first."""
        if self._sort:
            return ["sorted"]
        others = self._needs.routes - {Route.RACE} if self._race else self._needs.routes
        if self._race and not others:
            return ["race"]
        usual = others <= BOUNDED and not self._gathers and self._planner.variants.has("bounded", features)
        return ["race"] * self._race + ["bounded" if usual else "chain"]

    def launches(self, first_row: int, rows: int, placements: Mapping[str, int]) -> list[Launch]:
        """`placements` are the scalars that say where these rows' inputs and blocks lie."""
        call, fields, variants, features = self._call, self._fields, self._planner.variants, self._features()
        size, start = self._planner.vocabulary
        processed = "processed" in self._needs.logprob_modes
        # What scores the row again must do so before the history changes.
        publishes = call.action == Action.DRAW and not (call.append and (processed or self._rereads))
        amends = bool(self._needs.rare & AMENDING)
        options = self._options(publishes and not amends)
        scalars = {"vocab": size, "vocab_start": start, "run_length": variants.tile, "first_row": first_row}
        scalars |= {**result_scalars(fields), **self._scratch, **placements}
        launches: list[Launch] = []

        def add(
            kernel: Kernel, groups: int = 1, more: int = 0, *, on_demand: bool = False, **changed: int
        ) -> None:
            flat = kernel.name in ("branch", "commit") or scalars.get("turn")
            grid = groups, rows, 1 if flat else call.positions
            launch = Launch.of(kernel, grid, SLOTS, scalars | changed | {"options": options | more})
            launches.append(launch._replace(beside=bool(more & Option.BESIDE), on_demand=on_demand))

        def kernel(name: str) -> Kernel:
            heeds_history = self._rules or self._race or name not in _SCORING_ALONE
            return variants.smallest(name, features if heeds_history else features - {"PATHS"})

        if self._tree:
            add(kernel("branch"))
        if self._contents.most_matches:
            groups = max(1, -(-self._searched // (SEARCHED_AT_ONCE * kernel("search").workgroup_size)))
            # Workgroups cannot wait for each other, so several need a launch between clearing and searching.
            for phase in (Option.CLEAR | Option.SEARCH,) if groups == 1 else (Option.CLEAR, Option.SEARCH):
                add(kernel("search"), groups, phase)
        threads = scalars["chunks"] + scalars["most_singles"]
        idle = threads * rows * call.positions <= _BUSY_THREADS  # then singles get threads of their own
        add(kernel("prepare"), -(-(threads if idle else scalars["chunks"]) // PREPARE_WORKGROUP))
        if self._sort:
            tiles, run_length = -(-size // variants.tile), variants.tile
            add(kernel("sort_tiles"), tiles)
            while run_length < size:
                add(kernel("merge"), tiles, run_length=run_length)
                scalars |= {"sorted_at": scalars["merged_at"], "merged_at": scalars["sorted_at"]}
                run_length *= 2

        shortcuts, splits = self._shortcuts(features), self._contents.splits
        two = Option.TWO_SHORTCUTS * (len(shortcuts) == 2)
        logprobs = kernel("logprobs") if processed else variants.smallest("logprobs", set())
        # A running value depends on the draw before it, so such rows take their positions in turn.
        for turn in range(call.positions if self._needs.rare & RUNNING else 1):
            scalars["turn"] = turn
            for place, name in enumerate(name for name in shortcuts if not (turn and name == "race")):
                add(kernel(name), 1, two | Option.BESIDE * place | Option.SPLIT_FOLLOWS * bool(splits))
            for split in range(splits):
                add(kernel("long_pass"), self._contents.parts, splits_done=split)
                add(
                    kernel("chain"),
                    1,
                    two | Option.SPLIT_FOLLOWS * (split + 1 < splits),
                    splits_done=split + 1,
                )
            if self._contents.survey and not turn:
                add(logprobs, 1, Option.SURVEY_ONLY | Option.BESIDE)
            # Commit and amend could not run twice.
            add(kernel("general"), on_demand=publishes and not (amends or self._expects_general))
            if amends:
                add(kernel("amend"), 1, Option.PUBLISH * publishes)
            if self._imposes:
                add(kernel("impose"))
        scalars["turn"] = 0
        if call.action == Action.VERIFY_BLOCK:
            add(kernel("weigh_block"))
            add(kernel("settle_block"))
            if amends:
                add(kernel("amend"), 1, Option.ANY_TURN)

        if self._needs.logprob_modes:
            add(logprobs, 1, Option.SURVEYED * self._contents.survey)
        if call.expansion:
            add(kernel("expand"), -(-size // (PACK * kernel("expand").workgroup_size)))
        if self._measures:
            add(kernel("measure"))
        if call.keeps:
            add(kernel("kept"), -(-size // (PACK * kernel("kept").workgroup_size)))
        if not publishes:
            add(kernel("commit"))
        return launches
