"""Time divergences against closed forms (`speedup`), and their compilation (`first call`).

Prints Markdown tables. Each cell is for the value, then for the value with its gradient in q.
"""

import argparse
import re

import jax

from benchmarks.divergences import comparison, first_calls
from benchmarks.divergences.workloads import BASELINE_NAMES, list_workloads
from benchmarks.markdown import format_table


def run_benchmarks() -> None:
    """Runs the rows selected on the command line, and prints each when it is measured."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("select", nargs="*", help="run the rows that match any of these regexes")
    parser.add_argument("--seed", type=int, default=0)
    default_scale = 1 if jax.default_backend() == "cpu" else 16
    parser.add_argument("--scale", type=float, default=default_scale, help="batch size multiplier")
    parser.add_argument("--seconds", type=float, default=0.7, help="duration of one comparison")
    parser.add_argument("--baselines", nargs="+", choices=BASELINE_NAMES, default=BASELINE_NAMES)
    options = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)

    def is_selected(title: str) -> bool:
        return any(re.search(pattern, title) for pattern in options.select or [""])

    workloads = [
        (workload, baseline_names)
        for workload in list_workloads(options.scale)
        if is_selected(f"speedup: {workload.title}")
        and (baseline_names := workload.baselines.keys() & options.baselines)
    ]
    function_names = [name for name in first_calls.FUNCTIONS if is_selected(f"first call: {name}")]
    if not workloads and not function_names:
        parser.error("no row matches. Try `speedup`, `first call`, or the name of a family.")
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}.")
    if workloads:
        print(f"\n{format_table(comparison.HEADERS)}", end="")
    for workload, names in workloads:
        row = comparison.measure_workload(workload, names, options.seed, options.seconds)
        print(row, flush=True)
    if function_names:
        yardstick_seconds = first_calls.measure_yardstick()
        print(f"\nMultiples of the optimistix layer's first call, {yardstick_seconds:.2f} s:")
        print(f"\n{format_table(first_calls.HEADERS)}", end="")
    for name in function_names:
        print(first_calls.measure_function(name, yardstick_seconds, options.seed), flush=True)


if __name__ == "__main__":
    run_benchmarks()
