"""Brings an older run to the current format, so that no other code needs to know the older ones.

To change the format: edit schema.sql, add format_N.sql here, raise FORMAT, and add tests/data/format-N.sqlite.
A new field in a record is a change too, since earlier versions would take it for damage.
"""

import json
import re
import sqlite3
from pathlib import Path

FORMAT = 12

# The wording of formats 1 to 7. It must not follow changes to today's messages.
OLD_INHERITED = re.compile(r"[^\n]{0,80}? attempt (\d{1,18}), which was refused\. ", re.ASCII)
OLD_FINDING = re.compile(r"compute-sanitizer's (memcheck|racecheck|initcheck|synccheck) found a fault")
OLD_PROBE_LAYOUTS = {
    "a stream other than the default one": "other_stream",
    "inputs aligned to only 16 bytes": "barely_aligned",
    **{f"{layout} inputs": layout for layout in ("strided", "transposed", "offset")},
}


def migrate(database: sqlite3.Connection, version: int) -> None:
    """Applies each later format's script in a transaction of its own. Check the file's schema first."""
    database.create_function("verdict_in_format_8", 1, _verdict_in_format_8)
    for later in range(version + 1, FORMAT + 1):
        script = Path(__file__).with_name(f"format_{later}.sql").read_text(encoding="utf-8")
        database.executescript(f"BEGIN; {script} PRAGMA user_version = {later}; COMMIT;")


def _verdict_in_format_8(record: str) -> str:
    try:
        verdict = json.loads(record)
        if inherited := OLD_INHERITED.match(verdict["reason"]):
            verdict["inherited_from"] = int(inherited[1])
        finding = OLD_FINDING.match(verdict["reason"], inherited.end() if inherited else 0)
        if finding and verdict["status"] == "rejected":
            verdict["code"] = finding[1]
        for probe in verdict.get("probes", ()):
            name = probe["name"]
            probe["layout"] = next((new for old, new in OLD_PROBE_LAYOUTS.items() if name.startswith(old)), None)
            probe["shape"] = name.removeprefix("shape ") if name.startswith("shape ") else None
    except (LookupError, ValueError, TypeError, AttributeError, RecursionError):
        return record  # reading the verdict will report the damage
    return json.dumps(verdict, separators=(",", ":"))
