"""Loads a configuration for this process, and says what it will and will not record."""

import os
from dataclasses import replace
from pathlib import Path

from trainvitals.pipeline.config.loader import Config, ConfigSource, load_config
from trainvitals.pipeline.rundir.launch import CONFIG_VARIABLE, DIR_VARIABLE
from trainvitals.sinks.jsonl import JsonlSink


def configure(source: ConfigSource, dir: str | os.PathLike[str] | None) -> Config:
    """Under `trainvitals run`, its configuration and folder fill in what the script left out."""
    config = load_config(os.environ.get(CONFIG_VARIABLE) if source is None else source, dir)
    watched = os.environ.get(DIR_VARIABLE)
    if watched and dir is None and (source is None or config.dir is None):
        return replace(config, dir=Path(watched))
    return config


def gaps_for_report(config: Config) -> list[str]:
    """What `trainvitals report` will miss."""
    records = [
        entry
        for entry in config.sinks
        if issubclass(entry.cls, JsonlSink) and entry.options.get("dir") in (None, Path())
    ]
    if not records:
        return ["no jsonl sink writes to the run directory, so `trainvitals report` cannot read it"]
    if config.batch_timing is None:
        return ["there is no batch source, so `trainvitals report` will have no step events"]
    if not records[0].takes("step"):
        return [
            f"the {records[0].name} sink takes no step events, which `trainvitals report` needs"
        ]
    if not records[0].takes("run"):
        return [
            f"the {records[0].name} sink takes no run events, so a report cannot say how it ended"
        ]
    return []
