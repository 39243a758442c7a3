"""The base class of traffic rules, and the mean compliance of a run's rules."""

from collections.abc import Iterable
from typing import Any, override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.rules.drives import Drives, Verdicts, Violation
from wmeval_plugins.driving.rules.records import build_violation_records
from wmeval_sdk.arrays import Array

__all__ = ["Drives", "Overall", "Rule", "Verdicts", "Violation", "select_rules"]


class Rule(wm.Metric):
    """A traffic rule as a metric. A subclass implements `judge`.

    It then reports its compliance, violations and occasions, records each violation, and counts in `overall`.
    """

    needs = ("drives",)
    unit, better = "%", "higher"
    reason = "no drive had an occasion, or the map lacks the data"

    def judge(self, drives: Drives) -> Verdicts:
        """Evaluate the rule.

        Args:
            drives: The drives of one map.

        Returns:
            The occasions of each drive, and the violations. A drive with a violation must have an occasion.
        """
        raise NotImplementedError

    def count_violations(self, drives: Drives) -> tuple[dict[str, Array], list[Violation]]:
        """Return the count columns (B,) and the violations. `complied` is never negative."""
        if id(self) not in drives.rule_cache:
            occasions, violations = np.zeros(len(drives), int), []
            for rows, group in drives.by_map:
                verdicts = self.judge(group)
                occasions[rows] = verdicts.occasions
                violations += [
                    attrs.evolve(violation, drive=rows[violation.drive]) for violation in verdicts.violations
                ]
            event_counts = np.bincount([violation.drive for violation in violations], minlength=len(drives))
            if (event_counts[occasions == 0] > 0).any():
                raise wm.UserError(
                    f"The rule {self.name} returned a violation for a drive with no occasion. "
                    "`Verdicts.occasions` must be at least 1 for that drive."
                )
            counts = {
                "occasions": occasions,
                "complied": np.maximum(occasions - event_counts, 0),
                "violations": event_counts,
            }
            drives.rule_cache[id(self)] = counts, violations, self  # the reference prevents reuse of the id
        return drives.rule_cache[id(self)][:2]

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        counts, violations = self.count_violations(batch["drives"])
        return counts | {"records": build_violation_records(self.name, batch["drives"], violations)}

    @override
    def pool(self, totals: wm.Totals) -> dict[str, Any]:
        occasions, complied, violations = (totals.sums[name] for name in ("occasions", "complied", "violations"))
        return {
            "compliance": 100 * totals.ratio(complied, occasions),
            "violations": wm.Quantity(np.where(occasions > 0, violations, np.nan), "", "lower", exact=True),
            "occasions": wm.Quantity(occasions, "", "neither", exact=True),
        }


def select_rules(metrics: Iterable[wm.Metric]) -> tuple[Rule, ...]:
    """Return the rules in `metrics`. They form the batch field `rules`, which `overall` reads."""
    return tuple(metric for metric in metrics if isinstance(metric, Rule))


@attrs.frozen(kw_only=True)
class Overall(wm.Metric):
    """The mean compliance of the run's rules that had an occasion."""

    needs = ("drives", "rules")
    unit, better, reason = "%", "higher", "none of the run's rules had an occasion"

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        rule_counts = [rule.count_violations(batch["drives"])[0] for rule in batch["rules"]]
        return {
            column: np.array([counts[column] for counts in rule_counts], int).reshape(len(rule_counts), len(batch)).T
            for column in ("occasions", "complied")
        }

    @override
    def pool(self, totals: wm.Totals) -> dict[str, Any]:
        occasions = totals.sums["occasions"]
        applicable_count = (occasions > 0).sum(-1)
        rates = totals.sums["complied"] / np.maximum(occasions, 1)
        return {
            "": 100 * totals.ratio(rates.sum(-1), applicable_count),
            "rules": wm.Quantity(applicable_count, "", "neither", exact=True),
        }
