"""Keeps secrets out of the run directory, which people share.

A value is a secret if its name says so, if it has a credential's shape, or if the process was given
it as one, in its environment or its arguments. The rule is the same whatever syntax surrounds it.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from trainvitals.pipeline.encoding import encodable

MASK = "***"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These give a name away wherever they stand in it.
_TELLING = re.compile(
    r"passw(or)?d|passphrase|secret|credential|authori[sz]ation|cookie|webhook"
    r"|(api|access|private|account|license)key"
)
# These are also words of machine learning, as in `pad_token` and `key_dim`.
_AMBIGUOUS = re.compile(r"[a-z]*token|key|pass|pwd?|auth|creds?|sig|signature|bearer|jwt|dsn|pat")
_HARMLESS = re.compile(
    r"pad|eos|bos|unk|sep|cls|mask|special|start|end|max|min|num|per|dim|size|len|length|type"
    r"|heads|monitor|metric|sort|input|label|target|image|text|forward|backward|error|public"
)
_PLACES = frozenset({"file", "path", "dir", "env"})  # where a secret is kept is not the secret
_SETTING = re.compile(r"(?i)true|false|none|null|")
_NUMBER = re.compile(r"-?[0-9]{1,6}(\.[0-9]+)?(e-?[0-9]+)?")

_NAME = re.compile(r"(?<![\w.-])[\w.-]+")
_QUOTE = r"""\\*["']"""
_ASSIGNS = re.compile(rf"(?:{_QUOTE})?\]?[ \t]*(?:=>|:=|=|:(?!//))[ \t]*|{_QUOTE}, *(?=b?{_QUOTE})")
_FOLLOWS_FLAG = re.compile(r"[ \t]+(?!--)")
_FOLLOWS_IN_PROSE = re.compile(r"""[ \t]+(?:is +|was +)?(?=["']?(?=\S*[0-9])[\w+/=.-]{8})""")
_VALUE = re.compile(
    r"""b?(?P<quote>\\*["'])(?P<quoted>.*?)(?:(?<!\\)(?P=quote)|$)"""
    r"""|(?P<bracketed>[\[({][^\])}\n]*[\])}])"""
    r"""|(?P<bare>(?:(?i:bearer|basic|token|digest|apikey) +)?\S+?)"""
    r"""(?=[&,;][\w.-]+[=:]|[\\"',;)}\]]*(?:\s|$))""",
    re.MULTILINE,
)
_SHAPES = re.compile(
    r"\b(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|wandb_v1_|AKIA|ASIA|AIza)[\w-]{16,}"
    r"|\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"  # a JSON web token
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*"
    r"|(?<=://)(?:[^/\s:@]*:(?![0-9]+/)\S{1,500}|[^/\s]+)(?=@)"  # a URL's user and password
    r"|(?<=hooks\.slack\.com/)[\w/-]+|(?<=/webhooks/)[\w/-]+|(?<=/webhookb2/)[\w/@-]+"
)
_USER_FLAG = r"(?<![\w-])(?:-[uU]|-{0,2}(?:[\w.-]{1,30}[-_.])?(?:user|login))"
_USER_AND_PASSWORD = re.compile(
    rf"""({_USER_FLAG}(?:[= ]|["'], *)["']?[\w.@-]+:)[^\s"'/\\][^\s"']*"""
    r"""|((?<![^\s"'=])[\w.-]+:)[^\s"'/:]+(?=@(?!sha256)\w)"""
)
_LONGEST_TEXT = 2000
_LONGEST_SECRET = 4000  # read beyond the cut, so that a secret is not cut out of recognition
_SHORTEST_SUBSTITUTED = 4  # a rank or a batch size would match all over the text
_SHORTEST_GIVEN = 8
_DEEPEST = 20


@lru_cache(maxsize=1024)
def _telling_word(name: str) -> str | None:
    """Whether a name is "certain" to be a secret's, "possible", or neither."""
    words = [word.lower() for word in _WORD.findall(name)]
    if not words or words[-1] in _PLACES:
        return None
    if _TELLING.search("".join(words)):
        return "certain"
    own_words = [word.lower() for word in _WORD.findall(name.rpartition(".")[2])]
    if not any(map(_AMBIGUOUS.fullmatch, words)) or any(map(_HARMLESS.fullmatch, own_words)):
        return None
    return "certain" if _AMBIGUOUS.fullmatch(words[-1]) else "possible"


def is_secret(name: str) -> bool:
    """Whether a name alone says that its value is a secret."""
    return _telling_word(name[-200:]) == "certain"


def _hides(name: str, value: str) -> bool:
    telling = _telling_word(name[-200:])
    if telling is None or _SETTING.fullmatch(value):
        return False
    return telling == "certain" or not _NUMBER.fullmatch(value)


def _secret_in_argument(previous: str, argument: str) -> str:
    """The end of the argument that is a secret, spaces and all, or nothing."""
    is_flag = previous.startswith("-") and "=" not in previous and " " not in previous
    if is_flag and not argument.startswith("--") and _hides(previous, argument):
        return argument
    name, _, value = argument.partition("=")
    return value if _NAME.fullmatch(name.lstrip("+~")) and _hides(name, value) else ""


def _known_secrets(substituted: Iterable[str]) -> set[str]:
    given = {value for name, value in os.environ.copy().items() if _hides(name, value)}
    given.update(map(_secret_in_argument, sys.argv, sys.argv[1:]))
    given = {value for value in given if len(value) >= _SHORTEST_GIVEN and not os.path.isabs(value)}
    return given | {value for value in substituted if len(value) >= _SHORTEST_SUBSTITUTED}


def _named_secrets(text: str) -> Iterator[tuple[int, int]]:
    position = 0
    while name := _NAME.search(text, position):
        position = name.end()
        if _telling_word(name[0][-200:]) is None and name[0] != "login":
            continue
        spaced = _FOLLOWS_FLAG if name[0].startswith("-") else _FOLLOWS_IN_PROSE
        assigned = _ASSIGNS.match(text, position)
        joint = assigned or spaced.match(text, position)
        if joint and (value := _VALUE.match(text, joint.end())):
            part = value.lastgroup or 0
            if _hides(name[0], value[part]) or (name[0] == "login" and not assigned):
                position = value.end()
                yield value.span(part)


def _mask(text: str, known: Iterable[str]) -> str:
    for value in sorted(known, key=len, reverse=True):
        for spelling in (value, repr(value)[1:-1], quote(encodable(value), safe="")):
            text = text.replace(spelling, MASK)
    text = _SHAPES.sub(MASK, text)
    kept, position = [], 0
    for start, end in _named_secrets(text):
        kept.append(text[position:start])
        position = end
    text = MASK.join([*kept, text[position:]])
    return _USER_AND_PASSWORD.sub(lambda match: (match[1] or match[2]) + MASK, text)


def mask_text(text: str, substituted: Iterable[str] = (), *, longest: int = _LONGEST_TEXT) -> str:
    """The start of `text`, without secrets or the `substituted` values."""
    known = _known_secrets(substituted)
    return encodable(_mask(text[: longest + _LONGEST_SECRET], known)[:longest])


def mask_command(command: Sequence[str], substituted: Iterable[str] = ()) -> list[str]:
    known = _known_secrets(substituted)
    masked = []
    for previous, argument in zip(["", *command], command, strict=False):
        if secret := _secret_in_argument(previous, argument):
            argument = argument.removesuffix(secret) + MASK
        elif re.fullmatch(_USER_FLAG, previous) and (login := re.match(r"[\w.@-]+:", argument)):
            argument = login[0] + MASK
        text = _mask(argument[: _LONGEST_TEXT + _LONGEST_SECRET], known)
        masked.append(encodable(text[:_LONGEST_TEXT]))
    return masked


def mask_value(name: str, value: Any, _depth: int = 0) -> Any:
    """A named value, such as a hyperparameter, with secrets masked at any depth."""
    if isinstance(value, Mapping | list | tuple) and _depth >= _DEEPEST:
        return MASK
    if isinstance(value, Mapping):
        return {key: mask_value(f"{name}.{key}", item, _depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        if all(isinstance(item, str) for item in value):
            value = mask_command(value)
        return [mask_value(name, item, _depth + 1) for item in value]
    if _telling_word(name[-200:]) and _hides(name, str(value)):
        return MASK
    return mask_text(value) if isinstance(value, str) else value


def mask_urls(text: str) -> str:
    """Leaves only the scheme and host of each web address in a text."""
    return re.sub(r"""https?://[^\s"']+""", lambda match: mask_url(match[0]), text)


def mask_url(url: str) -> str:
    """A URL's scheme and host. The rest of a webhook's address is its password."""
    parts = re.fullmatch(r"(?s)(\w+://)(?:[^/?#]*@)?([\w.-]+|\[[\w:]+\])(:[0-9]+)?([/?#].*)?", url)
    if parts is None:
        return MASK
    rest = f"/{MASK}" if (parts[4] or "/") != "/" else ""
    return f"{parts[1]}{parts[2]}{parts[3] or ''}{rest}"
