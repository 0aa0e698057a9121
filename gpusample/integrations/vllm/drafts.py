"""Stands where vLLM's `RejectionSampler` does."""

from itertools import groupby
from typing import Any

import numpy as np
import torch
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from .sampler import VllmSampler


class DraftVerifier(RejectionSampler):  # type: ignore[misc]
    """Keeps a draft if plain decoding would have drawn it."""

    sampler: VllmSampler

    def _verify_in_chunks(
        self,
        logits: torch.Tensor,
        input_batch: Any,
        draft_logits: Any,
        draft_sampled: torch.Tensor,
        pos: torch.Tensor,
        max_chunk_logits: int,
        logprobs_dims: tuple[int, int] | None,
    ) -> tuple[torch.Tensor, torch.Tensor, Any, None]:
        tokens = self._verify_runs(logits, input_batch, draft_sampled)
        counts = (tokens >= 0).sum(1, dtype=torch.int32).clamp_min_(1)  # vLLM needs a token from an empty row
        sampled = self.sampler.as_token_ids(tokens)
        logprobs = self._get_logprobs_tensors(
            sampled,
            counts,
            logits,
            input_batch.cu_num_logits,
            input_batch.cu_num_logits_np,
            input_batch.expanded_idx_mapping,
            logprobs_dims,
        )
        return sampled, counts, logprobs, None

    def _verify_runs(self, logits: torch.Tensor, batch: Any, inputs: torch.Tensor) -> torch.Tensor:
        """One call for each run of requests with equally many drafts, whose logits are then a view.

        vLLM sorts its batch by length, so the runs are few. `inputs` has the token fed at each row of logits.
        """
        sampler, bounds = self.sampler, batch.cu_num_logits_np
        scores, sequences = sampler.apply_stock_rules(logits, batch), sampler.slots.rows(batch)
        tokens = inputs.new_full((batch.num_reqs, self.num_speculative_steps + 1), -1)
        first = 0
        for positions, run in groupby(np.diff(bounds).tolist()):
            end = first + len(list(run))
            span, members = slice(int(bounds[first]), int(bounds[end])), sequences[first:end]
            if positions == 1:
                tokens[first:end, 0] = sampler.drawer.step(scores[span], members).tokens
            else:
                drafts = inputs[span].view(-1, positions)[:, 1:]
                verified = sampler.drawer.verify(
                    torch.unflatten(scores[span], 0, (-1, positions)), members, drafts
                )
                tokens[first:end, :positions] = verified.tokens
            first = end
        return tokens
