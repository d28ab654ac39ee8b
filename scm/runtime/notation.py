"""YAML as people mean it: 1e-4 is a number, 032 is 32, 1:30 and 2027-01-04 are text, and a key is given once."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from scm.errors import explained, require

TAG = "tag:yaml.org,2002:"
NUMBERS = {
    "int": r"[-+]?\d[\d_]*$",
    "float": r"([-+]?(\d[\d_]*\.?[\d_]*|\.\d+)([eE][-+]?\d+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN))$",
}


class _Loader(yaml.SafeLoader):
    texts: Collection[str] = ()  # the ends of keys whose values stay text, even if they look like numbers

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        own = [key.value for key, _ in node.value if key.tag != f"{TAG}merge"]
        for key in own:
            if not isinstance(key, str) or own.count(key) > 1:
                problem = f"duplicate key {key}" if isinstance(key, str) else "a key that is no text"
                raise yaml.constructor.ConstructorError(None, None, f"found {problem}", node.start_mark)
        self.flatten_mapping(node)
        mapping = {}
        for key, value in node.value:
            text = key.value.rpartition(".")[2] in self.texts and value.tag in (f"{TAG}int", f"{TAG}float")
            mapping[key.value] = value.value if text else self.construct_object(value, deep=True)
        return mapping


class _Dumper(yaml.SafeDumper):
    """It quotes whatever either notation would take for something else than text."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Loader.yaml_implicit_resolvers = {
    first: [(tag, form) for tag, form in found if tag.removeprefix(TAG) in ("bool", "null", "merge")]
    for first, found in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _kind, _form in NUMBERS.items():
    for _side in _Loader, _Dumper:
        _side.add_implicit_resolver(TAG + _kind, re.compile(_form), list("-+.0123456789"))
_Loader.add_constructor(f"{TAG}int", lambda _, node: int(node.value.replace("_", "")))


def typed(key: str, text: str) -> Any:
    """The value of `key=text` on a command line."""
    with explained(f"cannot read {key}={text}"):
        return yaml.load(text, _Loader)


def read_yaml(path: Path, texts: Collection[str] = ()) -> dict[str, Any]:
    with explained(f"cannot read {path}"), path.open("rb") as file:
        loader = _Loader(file)
        loader.texts = texts
        values = loader.get_single_data()
    require(isinstance(values, dict) and values, f"{path} must hold lines of `key: value`")
    return values


def to_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, allow_unicode=True, sort_keys=False)
