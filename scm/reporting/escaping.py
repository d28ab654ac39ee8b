"""A user's words, as Markdown or LaTeX that shows just them."""

import html
import re

LATEX = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",
    "-": "{-}",  # two would be joined as a dash
    "[": "{[}",  # after a row's end, this or a star would be read as its option
    "*": "{*}",
}


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|!~$])", r"\\\1", html.escape(_one_line(text), quote=False))


def latex(text: str) -> str:
    return _one_line(text).translate(str.maketrans(LATEX))
