"""What the releases stored and promised. `v1_cases` has further work_dirs of format version 1."""

import json
import os
import shutil
import time
from pathlib import Path

FROZEN = Path(__file__).parent


def version_1(case, work_dir):
    """As if its answers had just been stored."""
    shutil.copytree(FROZEN / "v1_cases" / case, work_dir, copy_function=shutil.copyfile)


def backdate(folder, days):
    """Both the files and the ledgers' records."""
    then = time.time() - days * 86_400
    for file in folder.glob("**/ledger/*.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"at": then}))
    for file in folder.rglob("*"):
        os.utime(file, (then, then))
