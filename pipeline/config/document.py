"""Reads YAML, or a dict of the same shape, into plain values that remember their place."""

import codecs
import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from trainvitals.pipeline.faults import ConfigError, shortened
from trainvitals.pipeline.rundir.redaction import mask_urls

_MOST_BYTES = 1_000_000
_MOST_VALUES = 10_000
_DEEPEST = 20
_LONGEST_NAME = 200
_LONGEST_PROBLEM = 1000

# YAML 1.2's scalars. PyYAML's own are 1.1's, which read 5e-2 as text and 1:30 as 90.
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,30}")
_FLOAT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_STANDARD_TAG = "tag:yaml.org,2002:"
_HARMLESS_TAGS = {"str", "int", "float", "bool", "null", "map", "seq"}


@dataclass(frozen=True)
class ConfigNode:
    """A value in a configuration, with its place: a dict or list of nodes, or a leaf."""

    value: Any
    file: str
    line: int | None = None
    text: str | None = None  # an unquoted leaf as it was typed
    size: int = 1  # how many values it stands for, with aliases expanded
    depth: int = 0

    def error(self, key: str, problem: str) -> ConfigError:
        place = self.file if self.line is None else f"{self.file}:{self.line}"
        key, problem = mask_urls(key), mask_urls(problem)  # a webhook's address is a secret
        key, problem = shortened(key, _LONGEST_NAME), shortened(problem, _LONGEST_PROBLEM)
        return ConfigError(f"{place}: {key}: {problem}" if key else f"{place}: {problem}")

    def entries(self, key: str, known: list[str] | None = None, what: str = "key") -> "Entries":
        """This mapping's entries, which must be among `known`. An empty value is an empty one."""
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            raise self.error(key, f"expected `name: value` lines, got {self.sort()}")
        for name, node in self.value.items():
            if known is not None and name not in known:
                raise node.error(key, f'unknown {what} "{name}"{suggestion(name, known)}')
        return self.value

    def sort(self) -> str:
        if isinstance(self.value, dict | list):
            return "a mapping" if isinstance(self.value, dict) else "a list"
        return "nothing" if self.value is None else repr(self.value)[:60]


Entries = dict[str, ConfigNode]


def suggestion(name: str, known: list[str]) -> str:
    if close := get_close_matches(name[:_LONGEST_NAME].lower(), known, n=1):
        return f'; did you mean "{close[0]}"?'
    return f"; choose from {', '.join(sorted(known))}" if known else "; there are none"


def _collection(value: Entries | list[ConfigNode], start: ConfigNode, key: str) -> ConfigNode:
    children = list(value.values() if isinstance(value, dict) else value)
    size = 1 + sum(child.size for child in children)
    depth = 1 + max((child.depth for child in children), default=0)
    if size > _MOST_VALUES:
        raise start.error(key, f"more than {_MOST_VALUES:,} values once aliases are expanded")
    _check_depth(depth, start)
    return ConfigNode(value, start.file, start.line, size=size, depth=depth)


def _check_depth(depth: int, node: ConfigNode) -> None:
    if depth > _DEEPEST:
        raise node.error("", f"nested more than {_DEEPEST} levels deep")


def from_python(value: Any, file: str = "config", depth: int = 0) -> ConfigNode:
    here = ConfigNode(value, file)
    _check_depth(depth, here)
    if isinstance(value, Mapping):
        entries = {str(name): from_python(item, file, depth + 1) for name, item in value.items()}
        return _collection(entries, here, "")
    if isinstance(value, list | tuple):
        return _collection([from_python(item, file, depth + 1) for item in value], here, "")
    return here


def from_file(path: Path, file: str) -> ConfigNode:
    text = _read(path, file)
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        return _Composer(yaml.parse(text, Loader=loader), file).document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        lines = text.splitlines()
        line = min(mark.line + 1, len(lines)) if mark else 1
        if "\t" in lines[line - 1]:
            hint = "; indent with spaces, not tabs"
        elif any("\xa0" in near for near in lines[max(0, line - 2) : line]):
            hint = "; this line or the one before has a no-break space, as pasted from a web page"
        elif lines[line - 1].startswith("```"):
            hint = "; remove the ``` lines, which belong to the page that this was copied from"
        elif "${" in lines[line - 1]:
            hint = '; inside {...} or [...], quote a variable: "${NAME}"'
        elif error.context and error.context_mark:
            hint = f" ({error.context}, from line {error.context_mark.line + 1})"
        else:
            hint = ""
        raise ConfigError(f"{file}:{line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{file}: not valid YAML: {str(error).splitlines()[0]}") from None


def _read(path: Path, file: str) -> str:
    try:
        with path.open("rb") as stream:
            data = stream.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{file}: cannot be read: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise ConfigError(f"{file}: larger than 1 MB, so it cannot be a configuration")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{file}:{line}: not UTF-8 text; save the file as UTF-8") from None


def plain_value(text: str) -> Any:
    """What an unquoted YAML scalar means."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    with contextlib.suppress(ValueError):
        if _INTEGER.fullmatch(text):
            return int(text)
    return float(text) if len(text) < 100 and _FLOAT.fullmatch(text) else text


class _Composer:
    """A builder of nodes from the parser's events, so that no tag ever constructs an object."""

    def __init__(self, events: Iterator[Any], file: str) -> None:
        self._events = events
        self._file = file
        self._anchors: Entries = {}
        self._seen = 0

    def document(self) -> ConfigNode:
        root = ConfigNode(None, self._file, 1)
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self._node(next(self._events), "", 0)
                if root.value is not None and node.value is not None:
                    raise node.error("", "a second YAML document; keep one in a file")
                root = node if root.value is None else root
        return root

    def _node(self, event: Any, key: str, depth: int) -> ConfigNode:
        here = ConfigNode(None, self._file, event.start_mark.line + 1)
        _check_depth(depth, here)
        self._seen += 1
        if self._seen > 2 * _MOST_VALUES:
            raise here.error("", f"more than {_MOST_VALUES:,} values")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise here.error(key, f"*{event.anchor} refers to no earlier, finished anchor")
            return self._anchors[event.anchor]
        tag = event.tag and event.tag.removeprefix(_STANDARD_TAG)
        if tag and tag not in _HARMLESS_TAGS:
            raise here.error(key, f'the tag "{tag}" is not allowed; only plain values are')
        if isinstance(event, yaml.MappingStartEvent):
            node = _collection(self._mapping(key, depth), here, key)
        elif isinstance(event, yaml.SequenceStartEvent):
            items = [self._node(item, key, depth + 1) for item in self._until_end()]
            node = _collection(items, here, key)
        elif tag == "str" or (event.style and not tag):
            node = ConfigNode(event.value, here.file, here.line)
        else:
            node = ConfigNode(plain_value(event.value), here.file, here.line, text=event.value)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, key: str, depth: int) -> Entries:
        entries: Entries = {}
        for event in self._until_end():
            label = self._node(event, key, depth + 1)
            if isinstance(label.value, dict | list):
                raise label.error(key, f"a key must be a name, not {label.sort()}")
            name = label.text or str(label.value)
            if name in entries:
                raise label.error(
                    key, f'"{name}" is given twice; first on line {entries[name].line}'
                )
            node = self._node(next(self._events), f"{key}.{name}".lstrip("."), depth + 1)
            entries[name] = ConfigNode(
                node.value, node.file, label.line, node.text, node.size, node.depth
            )
        merged = entries.pop("<<", None)
        if merged is not None:
            for other in merged.value if isinstance(merged.value, list) else [merged]:
                entries = {**other.entries(key), **entries}
        return entries
