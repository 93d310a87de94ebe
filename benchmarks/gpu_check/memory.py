"""The batch forecast, against the batch at which the GPU really runs out of memory."""

import gc
import time

import torch
from torch import nn

from trainvitals import Agent
from trainvitals.report.rules.analysis import read_report

_WIDTH, _LAYERS = 96, 16
_STEPS = 4
_PRECISION = 0.03


def _train(samples, agent=None):
    layers = (layer for _ in range(_LAYERS) for layer in (nn.Linear(_WIDTH, _WIDTH), nn.GELU()))
    model = nn.Sequential(*layers).to("cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    batches = (torch.randn(samples, _WIDTH, device="cuda") for _ in range(_STEPS if agent else 2))
    if agent:
        agent.watch(model, optimizer)
    for batch in agent.steps(batches) if agent else batches:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if agent:
            time.sleep(0.5)  # so that NVML is polled meanwhile


def _start_afresh():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def _fits(samples):
    _start_afresh()
    try:
        _train(samples)
    except torch.OutOfMemoryError:
        return False
    return True


def forecast_and_limit(config, folder):
    """The batch that ran, the forecast, whether that fits, and the smallest seen not to fit."""
    activation_bytes = 2 * _LAYERS * _WIDTH * 4
    samples = torch.cuda.get_device_properties(0).total_memory // activation_bytes // 5
    _start_afresh()
    with Agent(config, dir=folder) as agent:
        _train(samples, agent)
    if (forecast := read_report(folder).max_batch_size) is None:
        return samples, None, False, None
    fits = _fits(forecast)
    low, high = (forecast, 6 * samples) if fits else (samples, forecast)
    while high - low > _PRECISION * low:
        middle = (low + high) // 2
        low, high = (middle, high) if _fits(middle) else (low, middle)
    return samples, forecast, fits, None if _fits(high) else high
