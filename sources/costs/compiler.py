"""Everything of torch.compile's that torch does not promise to keep."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from trainvitals.sources.costs.totals import Place

_LONGEST_REASON = 300


class CompilerHooks:
    """Calls `started` and `ended` around each compilation. It never imports the compiler."""

    def __init__(
        self, started: Callable[..., None], ended: Callable[..., None], warn: Callable[[str], None]
    ) -> None:
        self._hooks = {"start_callbacks": started, "end_callbacks": ended}
        self._warn = warn
        self._handler: Any = None
        self._usable = True

    def install(self) -> None:
        """Safe to repeat, as it must be: `torch.compiler.reset()` removes the hooks."""
        if self._usable and (module := sys.modules.get("torch._dynamo.callback")):
            try:
                self._handler = module.callback_handler
                for name, hook in self._hooks.items():
                    if hook not in (hooks := getattr(self._handler, name)):
                        hooks.append(hook)
            except (AttributeError, TypeError):
                self._usable = False
                self._warn("this torch has no compile callbacks, so recompilation is not timed")

    def remove(self) -> None:
        for name, hook in self._hooks.items():
            with contextlib.suppress(AttributeError, ValueError):
                getattr(self._handler, name).remove(hook)


def latest_compilation() -> tuple[Place | None, str | None]:
    """The function that was compiled last and why, as far as this torch records them."""
    read = getattr(sys.modules.get("torch._dynamo.utils"), "get_compilation_metrics", list)
    for record in reversed(list(read())):
        fields = (
            getattr(record, f"co_{name}", None) for name in ("filename", "firstlineno", "name")
        )
        file, line, function = fields
        if file and line and function:
            reason = getattr(record, "recompile_reason", None)
            return Place(file, line, function), str(reason)[:_LONGEST_REASON] if reason else None
    return None, None
