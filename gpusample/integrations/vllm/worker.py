"""vLLM's GPU worker and model runner, with the sampler replaced."""

from typing import Any

from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.sampler import Sampler as StockSampler
from vllm.v1.worker.gpu_worker import Worker as StockWorker

from .admission import RequestCheck
from .drafts import DraftVerifier
from .sampler import VllmSampler
from .support import check_options, refusal


class Runner(GPUModelRunner):  # type: ignore[misc]
    """Also tells the sampler a request's tokens, and when it leaves. Only a pipeline's last rank has one."""

    sampler: Any
    rejection_sampler: Any

    def replace_sampler(self) -> None:
        if self.sampler is None:
            return
        if type(self.sampler) is not StockSampler:
            raise refusal("model", f"model {self.model_config.model}, which has a sampler of its own")
        for processor in self.sampler.logits_processors[3:]:  # after vLLM's own; installed plugins too
            if not isinstance(processor, RequestCheck):
                raise refusal("logits_processors", f"logits_processors {type(processor).__name__}")
        self.sampler = self.rejection_sampler = None  # frees their memory first
        self.sampler = VllmSampler(self.vllm_config, self.req_states)
        if self.speculative_config is not None:
            self.rejection_sampler = DraftVerifier(self.sampler, self.speculative_config, self.device)

    def add_requests(self, scheduler_output: Any) -> None:
        if self.sampler is not None:
            joining = scheduler_output.scheduled_new_reqs
            self.sampler.arriving = {request.req_id: request.prefill_token_ids for request in joining}
        super().add_requests(scheduler_output)

    def finish_requests(self, scheduler_output: Any) -> None:
        if self.sampler is not None:
            for req_id in scheduler_output.preempted_req_ids or ():
                if (slot := self.req_states.req_id_to_index.get(req_id)) is not None:
                    self.sampler.slots.set_aside(slot, req_id)
            for req_id in scheduler_output.finished_req_ids:
                self.sampler.slots.forget(req_id)
        super().finish_requests(scheduler_output)

    def _remove_request(self, req_id: str) -> bool:
        slot = self.req_states.req_id_to_index.get(req_id)
        if self.sampler is not None and slot is not None:
            self.sampler.remove_request(slot)
        return bool(super()._remove_request(req_id))

    def shutdown(self) -> None:
        if isinstance(self.sampler, VllmSampler):
            self.sampler.drawer.close()
        super().shutdown()


class Worker(StockWorker):  # type: ignore[misc]
    """For `vllm serve --worker-cls gpusample.integrations.vllm.Worker`. docs/vllm.md has its limits."""

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        check_options(vllm_config)
        super().__init__(vllm_config, *args, **kwargs)

    def _make_model_runner(self) -> Runner:
        return Runner(self.vllm_config, self.device)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        super().load_model(load_dummy_weights=load_dummy_weights)
        self.model_runner.replace_sampler()  # outside the weights' memory pool, which sleep mode discards

    def compile_or_warm_up_model(self) -> Any:
        if self.model_runner.sampler is not None:
            self.model_runner.sampler.drawer.warm_up()
        return super().compile_or_warm_up_model()
