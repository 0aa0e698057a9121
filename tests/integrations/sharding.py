"""What the tests of `ShardedSampler` run on each rank, and on one `Sampler` to compare."""

import zlib

import numpy as np
import torch
import torch.distributed as dist

from gpusample.inputs.array_libraries import TensorView
from gpusample.integrations.distributed import ShardedSampler
from gpusample.limits import MAX_TOKEN_ID
from gpusample.parity import first_difference, inputs
from gpusample.parity.trial import Trial

# Where the shards meet, as shares of the row. In the parity cases' 1,301 columns, 32 parts two likely tokens.
CUTS = {2: [0.5], 3: [32 / 1301, 0.71], 4: [0.001, 0.4, 700 / 1301]}


def own_columns(size):
    edges = [0, *(round(share * size) for share in CUTS[dist.get_world_size()]), size]
    return slice(*edges[dist.get_rank() :][:2])


class Splitting:
    """A `ShardedSampler` that is given whole rows, and keeps its own columns of them."""

    def __init__(self, size, device, **options):
        self.sharded, self.size, self.device = ShardedSampler(size, **options), size, device

    def __getattr__(self, name):
        return getattr(self.sharded, name)

    def suspend(self):
        self.sharded._sampler.suspend()

    def step(self, logits, sequences, *, mask=None, unconditional=None, **options):
        if mask is not None and mask.dtype != bool:
            allowed = np.unpackbits(mask.view(np.uint8), axis=-1, bitorder="little").view(bool)
            mask = torch.tensor(inputs.mask_words(allowed[..., own_columns(self.size)]), device=self.device)
        else:
            mask = self._shard(mask)
        logits, unconditional = self._shard(logits), self._shard(unconditional)
        result = self.sharded.step(logits, sequences, mask=mask, unconditional=unconditional, **options)
        assert result.tokens.device == logits.device
        return result.numpy()

    def _shard(self, whole):
        if whole is None:
            return None
        if isinstance(whole, TensorView):
            whole = torch.from_numpy(whole.tensor).view(torch.bfloat16)
        else:
            whole = torch.from_numpy(whole.copy())
        return whole.to(self.device)[..., own_columns(self.size)]


class StepsOnly(Trial):
    """Puts a parity case's stateless draws through `step`, and leaves out `verify`."""

    def sample(self, logits, params, *, position=0, vocab_size=None, vocab_start=0, **options):
        sampler = self.sampler(vocab_size or logits.shape[-1], vocab_start)
        positions = np.broadcast_to(position, len(params))
        sequences = [
            sampler.add(each, tokens=np.full(at, MAX_TOKEN_ID))
            for each, at in zip(params, positions, strict=True)
        ]
        self.step(sampler, logits, sequences, **options)

    def every_way(self, logits, params, **options):
        self.sample(logits, params, **options)
        self.sample(logits, [each.replace(logprobs=5) for each in params], **options)
        processed = [each.replace(logprobs=3, logprobs_mode="processed") for each in params]
        self.sample(logits, processed, return_probs=True, **options)

    def verify(self, *_, **__):
        pass


class Sharded(StepsOnly):
    def __init__(self, backend, device):
        super().__init__(backend, "auto")
        self.device = device

    def sampler(self, vocab_size, vocab_start=0):
        sampler = Splitting(vocab_size, self.device, vocab_start=vocab_start, **self._target)
        self.enter_context(sampler.sharded)
        return sampler


def records_of(case, trial):
    with trial:
        case(trial)
    return trial.records


def answers(cases, backend="cpu", device="cpu"):
    """On a rank: each case's checksums. Rank 0 also compares the answers with those of one `Sampler`."""
    found = {name: records_of(case, Sharded(backend, device)) for name, case in cases.items()}
    for name, case in cases.items() if dist.get_rank() == 0 else ():
        difference = first_difference(found[name], records_of(case, StepsOnly("cpu", "auto")))
        assert difference is None, f"{name}: {difference}"
    return {
        name: [zlib.crc32(field.tobytes()) for record in records for field in record.fields.values()]
        for name, records in found.items()
    }
