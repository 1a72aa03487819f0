"""Speed and memory. Run `python -m benchmarks` from the repository's root."""

from pathlib import Path


def peak_bytes() -> int:
    """Unlike ru_maxrss, this leaves out the memory of the process that started this one."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
