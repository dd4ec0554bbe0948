"""The result type of ``ig.check``, whose import path is public."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Report:
    """The result of ``ig.check``. Its ``str`` joins the messages with newlines.

    Attributes:
        problems: One message for each defect that was found.
        skipped: One message for each check that could not run.

    Examples:
        >>> from infogeo_jax.learning.checking import Report
        >>> report = Report(problems=[], skipped=[])
        >>> print(report.ok, report)
        True No problem found.
    """

    problems: list[str]
    skipped: list[str]

    @property
    def ok(self) -> bool:
        """Whether ``problems`` is empty. Skipped checks do not count as problems."""
        return not self.problems

    def __str__(self) -> str:
        return "\n".join([*(self.problems or ["No problem found."]), *self.skipped])
