"""The peak FLOPs of NVIDIA's data-centre GPUs."""

import re

# Dense 16-bit tensor-core TFLOPs a second, which MFU is usually quoted against. First match wins.
_PEAKS = {
    r"GB[23]00": 2500.0,
    r"B200": 2250.0,
    r"H[12]00 NVL": 835.5,
    r"H100 PCIe": 756.0,
    r"H100 80GB HBM3|G?H200": 989.4,
    r"A100": 312.0,
    r"A40": 149.7,
    r"A30": 165.0,
    r"A10": 125.0,
    r"L40S": 362.0,
    r"L40": 181.0,
    r"L4": 121.0,
    r"V100S": 130.0,
    r"V100-PCIE": 112.0,
    r"V100-SXM2": 125.0,
    r"T4": 65.0,
}


def peak_flops_of(device_name: str) -> float | None:
    """None for a device that is not listed, and for a MIG instance, which is a slice of one."""
    for pattern, teraflops in _PEAKS.items():
        if re.search(rf"\b({pattern})\b", device_name) and "MIG" not in device_name:
            return teraflops * 1e12
    return None
