"""Latencies, from the times at which a run's transfers began and ended."""

from statistics import fmean

from ..poptorch_core import Error

#: Seconds, by tensor and then by iteration.
Times = list[list[float]]


def latency(starts: Times, ends: Times) -> tuple[float, float, float]:
    """The least, greatest and mean time from the first of an iteration's `starts` to the last of its `ends`.

    Where one tensor is transferred less often than another, an iteration is all that lies between two of its transfers.
    """
    # An input that nothing reads is never transferred.
    starts, ends = [times for times in starts if times], [times for times in ends if times]
    if not starts or not ends:
        raise Error("the last run transferred no input or no output, so it has no such latency")
    count = min(map(len, starts + ends))
    spans = [
        max(times[(at + 1) * len(times) // count - 1] for times in ends)
        - min(times[at * len(times) // count] for times in starts)
        for at in range(count)
    ]
    return min(spans), max(spans), fmean(spans)
