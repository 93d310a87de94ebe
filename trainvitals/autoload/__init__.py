"""Lightning calls this for every Trainer, through an entry point, so it must stay light."""

import os
from typing import Any


def callbacks() -> list[Any]:
    """Nothing, unless `trainvitals run` started this process."""
    if not os.environ.get("TRAINVITALS_DIR"):
        return []
    from trainvitals.pipeline.faults import describe, say

    try:
        from trainvitals.autoload.lightning import InjectedMonitor

        return [InjectedMonitor()]
    except Exception as error:
        say(f"not recording this Trainer: {describe(error)}")
        return []
