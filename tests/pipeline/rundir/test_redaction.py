from pathlib import Path

import pytest

from tests.processes import python
from trainvitals.pipeline.rundir.redaction import mask_command


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (["--api-key", "abc", "--lr", "3"], ["--api-key", "***", "--lr", "3"]),
        (["--hf_token=a b"], ["--hf_token=***"]),
        (["logger.apiKey=abc", "PASSWORD=x"], ["logger.apiKey=***", "PASSWORD=***"]),
        (["postgres://me:pw@db/x"], ["postgres://***@db/x"]),
        (["https://x/y?a=1&token=abc"], ["https://x/y?a=1&token=***"]),
        (["-c", "train --token abc --lr 3"], ["-c", "train --token *** --lr 3"]),
        (["--with", "hf_" + "a" * 30], ["--with", "***"]),
        (["--tokenizer", "gpt2", "--max-tokens=5", "--monkey", "1"], None),
    ],
)
def test_arguments_that_look_like_secrets_are_masked(given, kept):
    assert mask_command(given) == (kept or given)


def test_neither_secrets_nor_substituted_values_reach_the_run_directory():
    source = """
        import os
        from trainvitals import Agent, Sink
        class Alerts(Sink):
            def __init__(self, url: str): self.url = url
            def write(self, events): raise ValueError(self.url)
        sinks = {"csv": None, "jsonl": None, "alerts": {"type": Alerts, "url": "${URL}"}}
        with Agent({"sinks": sinks}, dir="run"):
            raise ValueError("cannot reach " + os.environ["URL"])
    """
    python(source, "--password", "hunter2", "--to=t0p-s3cret", status=1, env={"URL": "t0p-s3cret"})
    written = b"".join(path.read_bytes() for path in Path("run").iterdir())
    assert b"cannot reach ***" in written
    assert b"hunter2" not in written
    assert b"t0p-s3cret" not in written
