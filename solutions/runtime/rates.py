"""Reads the fitted rates of the families' estimates."""

import tomllib
from pathlib import Path
from types import SimpleNamespace

Rates = SimpleNamespace  # One table of the file, with a number for each of its keys.
PATH = Path(__file__).with_name("rates.toml")
RATES = {name: Rates(**table) for name, table in tomllib.loads(PATH.read_text(encoding="utf-8")).items()}
