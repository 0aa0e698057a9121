"""Sampling from a head that is split by vocabulary over `torch.distributed` ranks."""

from .sampler import ShardedSampler
from .sequence import ShardedSequence

__all__ = ["ShardedSampler", "ShardedSequence"]
