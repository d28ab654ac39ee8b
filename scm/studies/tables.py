"""A study's tables: one for each metric and number of steps, and all of them as one in Markdown and in LaTeX."""

import re
from collections.abc import Callable
from typing import NamedTuple

from scm.evaluation.metrics import METRICS
from scm.evaluation.words import with_margin
from scm.models.standing import Score
from scm.reporting import escaping
from scm.runtime.console import counted
from scm.studies import results
from scm.studies.results import Arm, Estimate


class Row(NamedTuple):
    name: str
    score: str
    difference: str = ""
    verdict: str = ""
    told: bool = False  # whether the seeds can tell it from the base
    lost: str = ""


class Table(NamedTuple):
    title: str
    rows: list[Row]


def of(arms: dict[str, list[Arm]], scales: dict[str, list[Score]]) -> list[Table]:
    """`scales` are the rows that are no variants, with a score for each seed."""
    base = next(iter(arms.values()))
    tables = []
    for key, steps in results.columns(arms):
        rows = [_row(group, base, (key, steps)) for group in arms.values()]
        for name, scores in scales.items():
            rows.append(Row(name, _shown(Estimate.of([one[key] for one in scores if one.get(key) is not None]))))
        metric = METRICS[key]
        tables.append(Table(f"{metric[0].upper()}{metric[1:]}, {counted(steps, 'step')}", rows))
    return tables


def _row(group: list[Arm], base: list[Arm], column: tuple[str, int]) -> Row:
    score = Estimate.of([arm.values[column] for arm in group if column in arm.values])
    difference = None if group is base else results.paired(group, base, column)
    verdict = "the base" if group is base else ""
    if difference and difference.sign:
        verdict = "better" if (difference.sign < 0) == (column[0] in ("fd", "kid")) else "worse"
    elif difference:
        verdict = f"{'one seed' if difference.margin is None else 'the seeds'} cannot tell them apart"
    count = sum(bool(arm.problem) for arm in group)
    lost = f"diverged on {count} of {len(group)} seeds" if count else ""
    told = bool(difference and difference.sign)
    return Row(group[0].variant, _shown(score), _shown(difference, "+"), verdict, told, lost)


def _shown(estimate: Estimate | None, sign: str = "") -> str:
    return with_margin(estimate.mean, estimate.margin, sign) if estimate else ""


def _cells(tables: list[Table], text: Callable[[str], str], number: Callable[[str, bool], str]) -> list[list[str]]:
    """A line of titles, and a line for each row. A difference that the seeds can tell is bold."""
    lines = [["", *(title for table in tables for title in (text(table.title), "Difference"))]]
    for rows in zip(*(table.rows for table in tables)):
        name = f"{rows[0].name} ({rows[0].lost})" if rows[0].lost else rows[0].name
        numbers = [(number(row.score, False), number(row.difference, row.told)) for row in rows]
        lines.append([text(name), *(cell for pair in numbers for cell in pair)])
    return lines


def markdown(tables: list[Table], caption: str) -> str:
    titles, *rows = _cells(tables, escaping.markdown, lambda number, bold: f"**{number}**" if bold else number)
    lines = [titles, ["---", *["---:"] * (len(titles) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{escaping.markdown(caption)}\n"


def latex(tables: list[Table], caption: str) -> str:
    """A `tabular` that needs no package."""

    def number(text: str, bold: bool) -> str:
        formula = re.sub(r"e([+-])0*(\d+)", r"\\cdot 10^{\1\2}", text).replace("^{+", "^{").replace("±", r"\pm")
        return text and (rf"{{\boldmath${formula}$}}" if bold else f"${formula}$")

    lines = [" & ".join(line) + r" \\" for line in _cells(tables, escaping.latex, number)]
    body = [rf"\begin{{tabular}}{{l{'rr' * len(tables)}}}", r"\hline", lines[0], r"\hline", *lines[1:], r"\hline"]
    return "\n".join([f"% {escaping.latex(caption)}", *body, r"\end{tabular}", ""])
