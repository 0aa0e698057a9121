"""Refuses a bad request in the API server, the only place where vLLM lets a plugin do so."""

from typing import Any

from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from .settings import read_request


class RequestCheck(LogitsProcessor):  # type: ignore[misc]
    """For `--logits-processors gpusample.integrations.vllm:RequestCheck`. It changes no logits."""

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        read_request(sampling_params)

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        return False

    def apply(self, logits: Any, ctx: Any) -> Any:
        return logits
