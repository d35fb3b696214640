"""The makers' peak rates for dense 16-bit products with fp32 sums. A device that is not here has no peak."""

PEAK_TFLOPS = {
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H200": 989,
    "NVIDIA H200 NVL": 835,
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100-PCIE-40GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA L40S": 362,
    "NVIDIA L4": 121,
}


def share_of_peak(flops_per_s: float, device: str | None) -> float | None:
    return flops_per_s / (PEAK_TFLOPS[device] * 1e12) if device in PEAK_TFLOPS else None
