"""Time the library against baselines (`peers`), and every public function against ψ (`width`).

Writes the results as Markdown tables and a figure.
"""

import argparse
import pathlib
import re

import jax
from tqdm import tqdm

from benchmarks import api_costs, report
from benchmarks.api_calls import API_CALLS
from benchmarks.harness import LIBRARY, run_benchmark
from benchmarks.suite import BenchmarkSpec, list_benchmarks


def compare_with_baseline(spec: BenchmarkSpec, seed: int) -> report.Comparison:
    """Runs ``spec`` and selects the fastest baseline, preferring those within tolerance."""
    benchmark = spec.build_benchmark(seed)
    measurements = run_benchmark(benchmark)
    library = measurements.pop(LIBRARY)
    accurate = [item for item in measurements.items() if item[1].error <= benchmark.tolerance]
    name, baseline = min(accurate or measurements.items(), key=lambda item: item[1].seconds)
    return report.Comparison(spec.name, spec.target_speedup, name, library, baseline)


def main() -> None:
    """Runs the benchmarks selected on the command line and writes the report."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("select", nargs="*", help="run the rows that match any of these regexes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every", action="store_true", help="time all 48 configurations")
    parser.add_argument("--output", type=pathlib.Path, default="build/benchmarks")
    default_scale = 1 if jax.default_backend() == "cpu" else 16
    parser.add_argument("--scale", type=int, default=default_scale, help="batch size multiplier")
    options = parser.parse_args()

    def is_selected(title: str) -> bool:
        return any(re.search(pattern, title) for pattern in options.select or [""])

    specs = [spec for spec in list_benchmarks(options.scale) if is_selected(f"peers: {spec.name}")]
    cost_jobs = [
        job
        for job in api_costs.generate_jobs(options.every)
        if is_selected(f"width: {job[0]}, {job[1]}")
    ]
    if not specs and not cost_jobs:
        parser.error("no row matches. Try `peers`, `width`, or the name of a function.")
    results = report.Results()
    for job in (progress := tqdm([*specs, *cost_jobs], disable=None)):
        progress.set_description(str(job[0])[:40])
        if isinstance(job, BenchmarkSpec):
            results.comparisons.append(compare_with_baseline(job, options.seed))
            progress.write(results.comparisons[-1].format_row())
        else:
            name, config = job
            results.costs[job] = cost = api_costs.measure_cost(
                API_CALLS[name], config, options.seed, options.scale
            )
            progress.write(f"| {name} | {config} | {report.format_cost(cost)} |")
        # Hundreds of cached executables would exceed the process's limit on memory mappings.
        jax.clear_caches()
        results.write_tables(options.output)
    results.write_figure(options.output)
    print(f"The tables and the figure are in {options.output}.")


if __name__ == "__main__":
    main()
