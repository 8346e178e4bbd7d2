"""Markdown tables, and putting them between a page's markers: `<!-- begin NAME -->` and `<!-- end NAME -->`."""

import re
from collections.abc import Collection, Mapping, Sequence


def table(rows: Sequence[Mapping[str, str]], words: Collection[str] = ()) -> str:
    """A row may lack a column. The first column and those in `words` are aligned left, and the rest right."""
    columns = list(max(rows, key=len))
    for row in rows:
        names = list(row)
        for index, name in enumerate(names):
            if name not in columns:
                columns.insert(columns.index(names[index - 1]) + 1, name)
    rule = "".join("|---" if column == columns[0] or column in words else "|--:" for column in columns) + "|"
    return "\n".join([_line(columns), rule, *(_line([row.get(column, "") for column in columns]) for row in rows)])


def _line(cells: Sequence[str]) -> str:
    return "".join(f"| {cell.replace('|', '/')} " if cell else "| " for cell in cells) + "|"


def rewritten(page: str, blocks: Mapping[str, str]) -> str:
    """The page with these blocks replaced, and everything else as it was."""
    for name, text in blocks.items():
        begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
        found = re.search(f"{re.escape(begin)}.*{re.escape(end)}", page, re.DOTALL)
        if not found or page.count(begin) + page.count(end) != 2:
            raise ValueError(f"the page should hold {begin} and then {end}, once each")
        page = f"{page[: found.start()]}{begin}\n\n{text}\n\n{end}{page[found.end() :]}"
    return page
