"""The data readers' errors advise `data.*` settings, which only training takes. This rewrites them for evaluation."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from scm.errors import UserError

SUBSTITUTIONS = {
    r"set data\.size to": "give --size to",
    r"set data\.size=null": "leave --size out",
    r"give data\.channels=.*": "save the images as RGB or greyscale",
    r"data\.caption=TEXT gives.*": "give --data that has a caption for each image",
    r"as data\.source=": "such as ",
    r" as data\.source\b": "",
}


@contextmanager
def rewrite_data_errors(range_option: str | None = None) -> Iterator[None]:
    """`range_option` is the command's equivalent of `data.range`, if it has one."""
    try:
        yield
    except UserError as error:
        substitutions = {r"give [^:]*data\.range.*": "rescale them to uint8 from 0 to 255"}
        if range_option:
            substitutions = {r"data\.range=\[(\d+),(\d+)\]": rf"{range_option} \1,\2", r"data\.range\b": range_option}
        message = str(error)
        for pattern, replacement in (SUBSTITUTIONS | substitutions).items():
            message = re.sub(pattern, replacement, message)
        raise UserError(message) from error
