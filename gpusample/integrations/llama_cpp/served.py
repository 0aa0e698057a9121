"""The model behind the server. It draws with the parameters of the request that it is answering."""

from collections import deque
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from ...errors import ParameterError
from ...params import SamplingParams
from ...result import Result
from ..banned_strings import BannedStrings
from .model import Llama

__all__ = ["ANSWERING", "Answering", "ServedLlama"]


class Answering(NamedTuple):
    params: SamplingParams
    banned: BannedStrings | None
    client_left: Callable[[], bool]


# The server passes on only the keys that it knows. A request's context follows it into tasks and threads.
ANSWERING: ContextVar[Answering] = ContextVar("answering")


class ServedLlama(Llama):
    """The server runs one request at a time."""

    def create_completion(self, *args: Any, **kwargs: Any) -> Any:
        self._unreported: deque[dict[int, float]] = deque()
        reply = super().create_completion(*args, **kwargs)
        if ANSWERING.get().params.logprobs is None:
            return reply
        return (
            self._with_our_logprobs(reply) if isinstance(reply, dict) else map(self._with_our_logprobs, reply)
        )

    def _params(self, arguments: Mapping[str, Any]) -> SamplingParams:
        params = ANSWERING.get().params
        if arguments["temp"] == 0:  # a chat format's own wish, as when it chooses a tool
            return SamplingParams.from_llama_cpp({"temperature": 0}, defaults=params)
        return params

    def _token_of(self, result: Result) -> int:
        if ANSWERING.get().client_left():
            raise ConnectionAbortedError
        (token,) = result.tolist(strict=False)
        if token < 0:
            raise ParameterError(
                "logit_bias", "no token is left: the grammar, logit_bias and ignore_eos ban all"
            )
        return token

    def _on_release(self, token: int, result: Result) -> None:
        if result.logprobs is not None and token != self.token_bos():  # the server reports none for that one
            top = zip(result.top_ids[0].tolist(), result.top_logprobs[0].tolist(), strict=True)
            logprobs = {each: logprob for each, logprob in top if each >= 0}
            logprobs.pop(token, None)
            self._unreported.append({token: float(result.logprobs[0])} | logprobs)

    def _banned(self) -> BannedStrings | None:
        return ANSWERING.get().banned

    def _with_our_logprobs(self, reply: Any) -> Any:
        """Puts the logprobs after sampling, drawn token first, in place of the server's raw ones."""
        if report := reply["choices"][0]["logprobs"]:
            count = len(report["tokens"])
            first = max(0, count - reply["usage"]["completion_tokens"]) if "usage" in reply else 0  # an echo
            for place in range(first, count):
                logprobs = self._unreported.popleft()
                report["token_logprobs"][place] = next(iter(logprobs.values()))
                report["top_logprobs"][place] = {
                    self.detokenize([token]).decode(errors="ignore"): logprobs[token]
                    for token in sorted(logprobs, key=logprobs.__getitem__, reverse=True)
                }
        return reply
