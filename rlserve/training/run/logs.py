"""A JSON Lines file with one record for each of some steps."""

import json
from pathlib import Path
from typing import Any

from rlserve.files import write_file


class StepLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.discarded = path.with_suffix(".discarded.jsonl")
        self.records: list[dict[str, Any]] = []

    def rewind(self, last_step: int) -> int:
        """Reads the records up to `last_step`. Later steps will run again: moves their lines away, and counts them."""
        lines = self.path.read_text(errors="replace").splitlines() if self.path.exists() else []
        kept: list[str] = []
        later: list[str] = []
        for line in lines:
            try:
                stays = (record := json.loads(line))["step"] <= last_step
            except (ValueError, KeyError, TypeError):  # cut short by a crash
                stays = False
            (kept if stays else later).append(line + "\n")
            if stays:
                self.records.append(record)
        if later:
            earlier = self.discarded.read_bytes() if self.discarded.exists() else b""
            write_file(self.discarded, earlier + "".join(later).encode())
            write_file(self.path, "".join(kept).encode(), durable=True)
        return len(later)

    def append(self, record: dict[str, Any]) -> None:
        self.records.append(record)
        with self.path.open("a") as file:
            file.write(json.dumps(record) + "\n")
