"""Keeps secrets out of the run directory, which people share."""

import re
from collections.abc import Iterable, Sequence

from trainvitals.pipeline.encoding import encodable

MASK = "***"

# Whole words only: --hf-token and apiKey are secrets, --tokenizer and --max-tokens are not.
_SECRET_NAME = re.compile(
    r"(?i)(^|[^a-z])((api|access|auth|secret|private|wandb|hf)?[-_.]?(token|key|secret)"
    r"|password|passwd|pwd|pass|passphrase|credentials?|auth|authorization)([-_.]id)?$"
)
_ASSIGNMENT = re.compile(
    r"([\w.-]+)(=|: +|\": *)((?:Bearer +)?(?:\"[^\"]*\"|'[^']*'|[^\s&,}]{1,400}))"
)
_FLAG_AND_VALUE = re.compile(r"(?<!\S)(--[\w.-]+)( +)([^\s-]\S*)")
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s]+(?=@)")
_KNOWN_TOKEN = re.compile(r"\b(hf_|sk-|gh[pousr]_|github_pat_|xox[abp]-|AKIA)[A-Za-z0-9_-]{16,}")
_LONGEST_TEXT = 2000
_SHORTEST_SECRET = 4  # a rank or a batch size would match all over the text


def _is_secret(name: str) -> bool:
    return _SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)) is not None


def mask_text(text: str, substituted: Iterable[str] = ()) -> str:
    def masked(match: re.Match[str]) -> str:
        name, joint, value = match.groups()
        return name + joint + (MASK if _is_secret(name) else _ASSIGNMENT.sub(masked, value))

    for value in sorted(substituted, key=len, reverse=True):
        if len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, MASK)
    text = _KNOWN_TOKEN.sub(MASK, _URL_PASSWORD.sub(MASK, text[:_LONGEST_TEXT]))
    text = _FLAG_AND_VALUE.sub(masked, _ASSIGNMENT.sub(masked, text))
    return encodable(text)


def mask_command(command: Sequence[str], substituted: Iterable[str] = ()) -> list[str]:
    masked = []
    for previous, argument in zip(["", *command], command, strict=False):
        name, equals, _ = argument.partition("=")
        if previous.startswith("-") and _is_secret(previous) and not argument.startswith("--"):
            masked.append(MASK)
        elif equals and " " not in name and _is_secret(name):
            masked.append(f"{mask_text(name, substituted)}={MASK}")
        else:
            masked.append(mask_text(argument, substituted))
    return masked
