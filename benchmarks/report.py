"""The results of a run, as Markdown tables and as a figure."""

import dataclasses
import pathlib
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from benchmarks.api_costs import CallConfig, Cost
from benchmarks.harness import Measurement
from benchmarks.markdown import format_number, format_row, format_table

_COMPARISON_HEADERS = [
    "Benchmark",
    "Fastest baseline",
    "Time (ms)",
    "Speedup",
    "Target",
    "Max error",
    "First call (s)",
]


class Comparison(NamedTuple):
    """The measurements of the library and of the fastest baseline on one benchmark."""

    name: str
    target_speedup: float
    baseline_name: str
    library: Measurement
    baseline: Measurement

    @property
    def speedup(self) -> float:
        """The baseline's time divided by the library's."""
        return round(self.baseline.seconds / self.library.seconds, 2)

    def format_row(self) -> str:
        """Formats the comparison as a table row. Paired values are library / baseline."""
        library, baseline = self.library, self.baseline
        return format_row(
            [
                self.name,
                self.baseline_name,
                f"{1e3 * library.seconds:.2f} / {1e3 * baseline.seconds:.2f}",
                f"{self.speedup:.2f}",
                f"{self.target_speedup:g}{', missed' * (self.speedup < self.target_speedup)}",
                f"{library.error:.0e} / {baseline.error:.0e}",
                f"{library.first_call_seconds:.1f} / {baseline.first_call_seconds:.1f}",
            ]
        )


def format_cost(cost: Cost) -> str:
    """Formats the time in ms and relative to ψ, and any fraction of non-finite results."""
    nan_suffix = f", {1 - cost.finite_fraction:.1%} NaN" * (cost.finite_fraction < 1)
    return (
        f"{format_number(1e3 * cost.seconds)} ms, {format_number(cost.ratio_to_psi)} ψ{nan_suffix}"
    )


@dataclasses.dataclass
class Results:
    """The baseline comparisons and the per-function costs collected so far."""

    comparisons: list[Comparison] = dataclasses.field(default_factory=list)
    costs: dict[tuple[str, CallConfig], Cost] = dataclasses.field(default_factory=dict)

    def _get_cost_labels(self) -> tuple[list[str], list[CallConfig]]:
        """Returns the distinct function names and configurations, in insertion order."""
        names, configs = zip(*self.costs, strict=True)
        return list(dict.fromkeys(names)), list(dict.fromkeys(configs))

    def _format_cost_table(self) -> str:
        """Formats the costs with a row per function and a column per configuration."""
        names, configs = self._get_cost_labels()

        def format_function_row(name: str) -> str:
            costs = [self.costs.get((name, config)) for config in configs]
            first_calls = [cost.first_call_seconds for cost in costs if cost]
            fields = (format_cost(cost) if cost else "" for cost in costs)
            return format_row([name, *fields, f"{min(first_calls):.1f} to {max(first_calls):.1f}"])

        return format_table(
            ["Function", *configs, "First call (s)"], map(format_function_row, names)
        )

    def write_tables(self, output_directory: pathlib.Path) -> None:
        """Writes ``results.md``, creating ``output_directory`` if needed."""
        sections = [f"JAX {jax.__version__} on {jax.devices()[0].device_kind}.\n"]
        if self.comparisons:
            sections.append(
                format_table(_COMPARISON_HEADERS, (row.format_row() for row in self.comparisons))
            )
        if self.costs:
            sections.append(self._format_cost_table())
        output_directory.mkdir(parents=True, exist_ok=True)
        (output_directory / "results.md").write_text("\n".join(sections), encoding="utf-8")

    def _plot_speedups(self, axes: Axes) -> None:
        """Plots each speedup as a bar, with a marker at its target."""
        names, speedups, targets = zip(
            *(
                (f"{row.name} / {row.baseline_name}", row.speedup, row.target_speedup)
                for row in self.comparisons
            ),
            strict=True,
        )
        positions, meets_target = range(len(names)), np.greater_equal(speedups, targets)
        colors = np.where(meets_target, "tab:blue", "tab:orange")
        axes.barh(positions, np.subtract(speedups, 1), left=1, color=colors)
        axes.scatter(targets, positions, marker="|", color="black", label="target", zorder=2)
        axes.set(xscale="log", title="Speedup over the baseline", ylim=(len(names), -1))
        axes.set_yticks(positions, names, fontsize=7)
        axes.legend(loc="upper right")

    def _plot_costs(self, axes: Axes) -> None:
        """Plots the times relative to ψ as a heat map."""
        names, configs = self._get_cost_labels()
        grid = np.full((len(names), len(configs)), np.nan)
        for (name, config), cost in self.costs.items():
            index = names.index(name), configs.index(config)
            grid[index] = cost.ratio_to_psi
            axes.text(
                *index[::-1],
                format_number(cost.ratio_to_psi),
                ha="center",
                va="center",
                fontsize=6,
            )
        axes.imshow(grid, cmap="Oranges", norm=LogNorm(1, 1e6), aspect="auto")
        axes.set_title("Time relative to ψ")
        axes.set_yticks(range(len(names)), names, fontsize=7)
        axes.set_xticks(range(len(configs)), map(str, configs), fontsize=7, rotation=30, ha="right")

    def write_figure(self, output_directory: pathlib.Path) -> None:
        """Writes ``results.png``, with one panel for each non-empty table."""
        panels = [self._plot_speedups] * bool(self.comparisons) + [self._plot_costs] * bool(
            self.costs
        )
        figure = Figure(figsize=(7 * len(panels), 9), layout="constrained")
        for plot_panel, axes in zip(
            panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True
        ):
            plot_panel(axes)
        figure.savefig(output_directory / "results.png", dpi=110)
