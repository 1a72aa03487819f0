"""The compose file and its settings."""

from pathlib import Path

import yaml

PROJECT = Path(__file__).parents[2]
FILE = PROJECT / "docker-compose.yaml"
SERVICES = yaml.safe_load(FILE.read_text())["services"]
SETTINGS = SERVICES["worker-1"]["environment"]
