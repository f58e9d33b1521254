"""Chooses the sizes of a symbolic run, so that each can be told from the graph's own sizes."""

import math
from collections.abc import Iterator
from itertools import count

from tfspark.graph.symbolic.values import SymbolicRun

OPEN_SIZE = 192  # stands in for an open size; it suits Inception, and halves six times
NEAR = 2  # no size in the graph comes this close to a multiple of the distinct batch size


def distinct_primes(run: SymbolicRun) -> Iterator[int]:
    """Yields the primes that no size in the run is close to a multiple of.

    With one as the batch size, a size is a multiple of it only if it grows with the batch.
    """
    seen = {OPEN_SIZE}
    for op in run.ops:
        for value in op.outputs:
            seen.update(size for size in value.dims if size)
            seen.update(n for n in value.spec.const or () if isinstance(n, int))
    primes = (n for n in count(211) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    large = [size for size in seen if size > NEAR]
    return (p for p in primes if all((size + NEAR) % p > 2 * NEAR for size in large))
