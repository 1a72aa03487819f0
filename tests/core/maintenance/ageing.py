"""Runs that have grown old."""

import os
import time

DAY = 86_400


def age(bedrock, days):
    for file in bedrock.work_dir.rglob("*"):
        os.utime(file, (time.time() - days * DAY,) * 2)


def left_behind(bench):
    """But for what outlasts a purge: the format, the spend, and the catalogs and marks, which order the writers."""
    files = (path for path in bench.work_dir.rglob("*") if path.is_file() and path.parents[1].name != "purged")
    files = (path for path in files if path.name != "format.json")
    return [str(path.relative_to(bench.work_dir)) for path in files if path.parent.name not in ("spend", "catalog")]
