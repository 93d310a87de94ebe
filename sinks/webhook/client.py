"""Posts to a webhook. Its URL is a secret, so no error that leaves this module holds it."""

import contextlib
import email.utils
import http.client
import time
import urllib.error
import urllib.parse
import urllib.request
from datetime import timezone

from trainvitals.pipeline.faults import ConfigError

_TIMEOUT_S = 4.0
_TEMPORARY_STATUSES = (408, 429)  # and all from 500


class PostFailed(Exception):
    """The error for a post that was not accepted."""

    def __init__(self, reason: str, *, temporary: bool, retry_after_s: float = 0.0) -> None:
        super().__init__(reason)
        self.temporary = temporary
        self.retry_after_s = retry_after_s


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A handler that refuses redirects, which would turn the post into a GET that says nothing."""

    def redirect_request(self, *args: object, **kwargs: object) -> None:
        return None


def check_url(url: str) -> None:
    try:
        parts = urllib.parse.urlsplit(url)
        whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        whole = False
    if not whole or not (url.isascii() and url.isprintable()) or " " in url:
        raise ConfigError(
            "url must be a whole http or https address, in ASCII and without spaces"
            if url
            else "url is empty; if it comes from a variable, export that"
        )
    if "@" in parts.netloc:
        raise ConfigError("url cannot hold a user name or a password before its host")


def post(url: str, body: bytes) -> None:
    """Goes through the proxy that the environment names, as compute nodes often must."""
    headers = {"Content-Type": "application/json", "User-Agent": "trainvitals"}
    request = urllib.request.Request(url, body, headers)
    try:
        urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_S).close()
    except urllib.error.HTTPError as reply:
        reply.close()
        raise PostFailed(
            f"the server answered {reply.code} {http.client.responses.get(reply.code, '')}".strip(),
            temporary=reply.code in _TEMPORARY_STATUSES or reply.code >= 500,
            retry_after_s=_retry_after_s(reply.headers.get("Retry-After", "")),
        ) from None
    except Exception as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        reason = getattr(cause, "strerror", None) or type(cause).__name__
        raise PostFailed(f"the server cannot be reached ({reason})", temporary=True) from None


def _retry_after_s(header: str) -> float:
    """The header gives either seconds or a date."""
    with contextlib.suppress(ValueError):
        return max(0.0, float(header))  # in this order, NaN gives 0
    with contextlib.suppress(ValueError, OverflowError):
        date = email.utils.parsedate_to_datetime(header)
        return date.replace(tzinfo=date.tzinfo or timezone.utc).timestamp() - time.time()
    return 0.0
