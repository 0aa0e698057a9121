"""Stands where vLLM's `Sampler` does."""

import copy
import logging
from typing import Any

import numpy as np
import torch
from vllm.sampling_params import SamplingParams as RequestParams
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import get_num_sampled_and_rejected
from vllm.v1.worker.gpu.metrics.logits import get_num_nans
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler as StockSampler

from ...limits import MAX_LOGPROBS
from ...params import SamplingParams
from ...result import Result
from ...sampler import Sampler
from .settings import outlives_stop_tokens, read_request, read_xargs
from .slots import Slots

_LOG = logging.getLogger("gpusample")
_NEUTRAL = RequestParams()


class VllmSampler(StockSampler):  # type: ignore[misc]
    """vLLM's own state stays for its drafters, and for the two rules that its kernels still apply."""

    logits_processors: list[Any]

    def __init__(self, config: Any, req_states: Any) -> None:
        count, device = req_states.max_num_reqs, req_states.device
        super().__init__(
            config, count, req_states.vocab_size, device, req_states, config.model_config.logprobs_mode
        )
        self.penalties_state.output_bin_counts = None  # [slots, vocabulary], which nothing reads now
        self._min_tokens_state = self.logits_processors[0]
        self.logits_processors = [self._min_tokens_state]

        self.drawer = Sampler(req_states.vocab_size, backend=str(device))
        self.slots = Slots(self.drawer, count)
        self.arriving: dict[str, Any] = {}  # by request id, the tokens that `add_request` is not handed
        self._uses_stock_rules: set[int] = set()
        self._wants_logprobs: set[int] = set()
        self._zero = torch.zeros(1, 1, dtype=torch.int64, device=device)
        ones = torch.ones(count, dtype=torch.int32, device=device)
        zeros = torch.zeros_like(ones)
        self._one_token_each = [(ones[:rows], zeros[:rows]) for rows in range(count + 1)]

    def add_request(self, req_idx: int, sampling_params: Any) -> None:
        self.remove_request(req_idx)
        self.sampling_states.add_request(req_idx, sampling_params)
        self.logprob_token_ids_state.add_request(req_idx, sampling_params)
        if sampling_params.num_logprobs is not None:
            self._wants_logprobs.add(req_idx)
        request_id = self.req_states.index_to_req_id.get(req_idx)  # None while vLLM profiles
        try:
            self._open(req_idx, request_id, sampling_params)
            self._set_stock_rules(req_idx, sampling_params)
        except ValueError as error:
            # An exception here would end the engine, and a worker has no way to fail one request.
            _LOG.error("Request %r is refused, and gets only its end token: %s", request_id, error)
            self.slots.open(req_idx, self._only_end_token(sampling_params))
            self._set_stock_rules(req_idx, _NEUTRAL)

    def remove_request(self, req_idx: int) -> None:
        self.slots.close(req_idx)
        self._uses_stock_rules.discard(req_idx)
        self._wants_logprobs.discard(req_idx)

    def __call__(self, logits: torch.Tensor, input_batch: Any) -> Any:
        scores = self.apply_stock_rules(logits, input_batch)
        result = self.drawer.step(scores, self.slots.rows(input_batch))
        sampled = self.as_token_ids(result.tokens.unsqueeze(1))
        num_sampled, num_rejected = self._one_token_each[input_batch.num_reqs]
        if input_batch.has_prefill:
            num_sampled, num_rejected = get_num_sampled_and_rejected(
                num_sampled.clone(),
                input_batch.seq_lens,
                input_batch.cu_num_logits,
                input_batch.idx_mapping,
                self.req_states.prefill_len.gpu,
            )
        logprobs = None
        if self._wants_logprobs:
            logprobs = self._logprobs(logits, input_batch, sampled, result if scores is logits else None)
        num_nans = get_num_nans(logits) if self.compute_nans else None
        return SamplerOutput(sampled, logprobs, num_nans, num_sampled, num_rejected)

    def as_token_ids(self, tokens: torch.Tensor) -> torch.Tensor:
        """int64, in one launch. vLLM indexes with these, so -1 becomes its own answer to an empty row: 0."""
        return torch.maximum(tokens, self._zero)

    def apply_stock_rules(self, logits: torch.Tensor, batch: Any) -> torch.Tensor:
        """The logits, or a copy after vLLM's thinking budget and `min_tokens` if a row leaves those to it."""
        if not self._uses_stock_rules or self._uses_stock_rules.isdisjoint(batch.idx_mapping_np.tolist()):
            return logits
        context = LogitsContext(
            expanded_idx_mapping=batch.expanded_idx_mapping,
            idx_mapping=batch.idx_mapping,
            idx_mapping_np=batch.idx_mapping_np,
            expanded_local_pos=batch.expanded_local_pos,
            input_ids=batch.input_ids[batch.logits_indices],
            pos=batch.positions[batch.logits_indices],
            seq_lens_upper_bound_np=batch.seq_lens_cpu_upper_bound.numpy(),
        )
        scores = logits.to(torch.float32, copy=True)
        self._min_tokens_state.apply(scores, context)
        self.thinking_budget_state.apply(scores, context)
        return scores

    def _open(self, slot: int, request_id: str, request: Any) -> None:
        history, split = self.arriving.pop(request_id, []), int(self.req_states.prompt_len.np[slot])
        if self.slots.resume(slot, request_id, history[split:]):
            return
        # vLLM's seed also where the request names none: tensor-parallel ranks agree on it.
        params = read_request(request, int(self.sampling_states.seeds.np[slot]) % 2**64)
        if read_xargs(request):
            prompt = history[:split]
        elif params.repetition_penalty != 1:
            # An id that matches nothing keeps a bad word from starting in the prompt, as in vLLM.
            prompt = [*history[:split], self.req_states.vocab_size]
        else:
            prompt = []  # nothing reads it
        self.slots.open(slot, params, np.array(prompt, np.int32), history[split:])

    def _only_end_token(self, request: Any) -> SamplingParams:
        endings = (request.eos_token_id, *request.stop_token_ids, *request.all_stop_token_ids, 0)
        token = next(each for each in endings if each is not None and 0 <= each < self.req_states.vocab_size)
        return read_request(RequestParams(allowed_token_ids=[token], logprobs=request.logprobs))

    def _set_stock_rules(self, slot: int, request: Any) -> None:
        held_back = _NEUTRAL
        if outlives_stop_tokens(request):
            held_back = copy.copy(request)
            held_back.logit_bias = held_back.allowed_token_ids = None
        holds_back = self._min_tokens_state.add_request(slot, held_back)
        if self.thinking_budget_state.add_request(slot, request) or holds_back:
            self._uses_stock_rules.add(slot)

    def _logprobs(
        self, logits: torch.Tensor, batch: Any, sampled: torch.Tensor, result: Result | None
    ) -> Any:
        """`result` is None unless it was drawn from these very logits."""
        wanted = self.get_logprobs_dims(batch.idx_mapping_np)
        if wanted is None:
            return None
        top, chosen_ids = wanted
        as_logits = self.logprobs_mode == "raw_logits"
        # A grammar can leave fewer tokens than were asked for, and vLLM takes no padding in their place.
        beyond_result = as_logits or chosen_ids or top > MAX_LOGPROBS or batch.has_structured_output_reqs
        if result is None or beyond_result or result.logprobs is None:
            return compute_topk_scores(
                logits,
                top,
                sampled.view(-1),
                logprob_token_ids_state=self.logprob_token_ids_state,
                expanded_idx_mapping=batch.expanded_idx_mapping,
                max_per_req_token_ids=chosen_ids,
                logits_mode=as_logits,
            )
        return LogprobsTensors(
            self.as_token_ids(torch.cat((result.tokens.unsqueeze(1), result.top_ids), 1)),
            torch.cat((result.logprobs.unsqueeze(1), result.top_logprobs), 1),
            result.ranks,
        )
