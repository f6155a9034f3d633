"""What the benchmarks share: timing in turns, and tables in Markdown."""

import statistics
import time


def seconds(action, *arguments, clock=time.perf_counter):
    began = clock()
    action(*arguments)
    return clock() - began


def wait_until_idle():
    """A library's threads spin for a while after its work, and would slow the next one's."""
    for _ in range(100):
        if seconds(time.sleep, 0.01, clock=time.process_time) < 0.001:
            return


def turn(run, least=0.04, untimed=1):
    """The median time of the calls in `least` seconds, after those that wake the threads."""
    wait_until_idle()
    for _ in range(untimed):
        run()
    times = []
    while len(times) < 2 or sum(times) < least:
        times.append(seconds(run))
    return statistics.median(times)


def in_turns(runs, rounds, measure=turn):
    """The median time of each, by name. They take turns, since a machine's speed drifts."""
    taken = [{name: measure(run) for name, run in runs.items()} for _ in range(rounds)]
    return {name: statistics.median(times[name] for times in taken) for name in runs}


def heading(*columns):
    """Start a table. Its rows are printed as they are measured."""
    print()
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def rounded(figure):
    """To three digits, or to a whole number."""
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:#.3g}"


def milliseconds(taken):
    return rounded(taken * 1e3)


def summary(ratios, mean, least):
    """Of a table's ratios, with their targets."""
    if ratios:
        print(
            f"\nOf {len(ratios)} cases, the geometric mean is "
            f"{statistics.geometric_mean(ratios):.2f} (target {mean}), "
            f"and the least {min(ratios):.2f} (target {least})."
        )
