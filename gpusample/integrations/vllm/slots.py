"""The sequence in each of vLLM's request slots."""

from typing import Any

import numpy as np

from ...params import SamplingParams
from ...sampler import Sampler
from ...sequence import Sequence

_STOPPED = SamplingParams(temperature=0, stop_token_ids=[0])


class Slots:
    def __init__(self, sampler: Sampler, count: int) -> None:
        self._sampler = sampler
        # A stopped sequence takes a row and changes nothing, which saves copying the other rows' logits.
        self._idle = [sampler.add(_STOPPED, tokens=[0]) for _ in range(count)]
        self._sequences = self._idle.copy()
        self._preempted: dict[str, Sequence] = {}

    def open(self, slot: int, params: SamplingParams, prompt: Any = (), tokens: Any = ()) -> None:
        self.close(slot)
        self._sequences[slot] = self._sampler.add(params, prompt, tokens=tokens)

    def close(self, slot: int) -> None:
        if self._sequences[slot] is not self._idle[slot]:
            self._sequences[slot].close()
            self._sequences[slot] = self._idle[slot]

    def set_aside(self, slot: int, request_id: str) -> None:
        """Keeps a preempted request's sequence if it has a running value, which its tokens do not tell."""
        params = self._sequences[slot].params
        if params.mirostat_tau is not None or params.adaptive_target is not None:
            self._preempted[request_id], self._sequences[slot] = self._sequences[slot], self._idle[slot]

    def resume(self, slot: int, request_id: str, tokens: list[int]) -> bool:
        """Whether a sequence was set aside with these tokens, and is now in the slot."""
        drawn = self._preempted[request_id].tokens if request_id in self._preempted else []
        if not tokens or drawn[: len(tokens)] != tokens:
            self.forget(request_id)
            return False
        self.close(slot)
        self._sequences[slot] = sequence = self._preempted.pop(request_id)
        self._sampler.rewind([sequence], len(drawn) - len(tokens))  # vLLM may drop those that were in flight
        return True

    def forget(self, request_id: str) -> None:
        if request_id in self._preempted:
            self._preempted.pop(request_id).close()

    def rows(self, batch: Any) -> list[Sequence]:
        """The sequences of an `InputBatch`. A request with more of its prompt to come gets an idle one."""
        slots, sequences = batch.idx_mapping_np.tolist(), self._sequences
        rows = [sequences[slot] for slot in slots]
        if batch.has_prefill:
            computed = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens
            for row in np.flatnonzero(computed < batch.prefill_len_np).tolist():
                rows[row] = self._idle[slots[row]]
        return rows
