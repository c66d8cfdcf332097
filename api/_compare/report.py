"""What `compare` returns, and its table and JSON."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

from tensorway._compare import page, wording
from tensorway._compare.difference import Difference
from tensorway._compare.findings import Findings
from tensorway._files.atomic import staged
from tensorway._files.contents import PathLike, as_path
from tensorway.core import pickling
from tensorway.core.errors import ArgumentError

JSON_FORMAT = 2


@pickling.record
@dataclass(frozen=True, repr=False)
class Report(Findings):
    """The result of a comparison. It is true if the two sides agree, and prints as a table."""

    __module__ = "tensorway"

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as in the JSON file."""
        first = self.first_divergence
        return {
            "format": JSON_FORMAT,
            "ok": self.ok,
            "reference": self.reference,
            "candidate": self.candidate,
            "outputs": [_plain(each) for each in self.outputs.values()],
            "first_divergence": first.name if first else None,
            "layers": [_plain(each) for each in self.layers],
            "ranking": [each.name for each in self.ranking],
            "unmatched": dict(self.unmatched),
            "notes": list(self.notes),
        }

    def save(self, path: PathLike) -> None:
        """Writes a .json file, or an .html page that needs no other file."""
        file = as_path(path)
        if file.suffix.lower() == ".json":
            text = json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n"
        elif file.suffix.lower() in (".html", ".htm"):
            text = page.render(self)
        else:
            raise ArgumentError(f"a report is saved as .json or .html, not as {str(file)!r}")
        with staged(file) as temporary:
            temporary.write_text(text, "utf-8")

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return wording.text(self)

    __repr__ = __str__  # so that a notebook, and a failed `assert report.ok`, show it


def _plain(difference: Difference) -> dict[str, Any]:
    def plain(value: object) -> object:
        if isinstance(value, float) and not math.isfinite(value):
            return None  # JSON has no infinity
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items()}
        return list(value) if isinstance(value, tuple) else value

    return {"name": difference.name, "ok": difference.ok} | {
        k: plain(v) for k, v in asdict(difference).items()
    }
