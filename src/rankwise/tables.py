"""Tables, counted nouns and dtypes as text. Plain strings, so that a user's text is never read as markup."""

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]], columns: Sequence[str], gap: int = 2) -> list[str]:
    """One line for each row, with `gap` spaces between columns.

    Each of `columns` is "<" or ">" to align left or right, and optionally a least width, as in ">10". Least widths
    line up rows that are formatted one at a time.
    """
    specs = [
        f"{column[0]}{max(int(column[1:] or 0), *map(len, cells))}"
        for column, cells in zip(columns, zip(*rows, strict=True), strict=True)
    ]
    return [(" " * gap).join(map(format, row, specs)).rstrip() for row in rows]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("ch") else "s")


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
