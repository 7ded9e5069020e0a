"""Read what `kofferdam-ctl events --json` printed."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import jsonschema

from kofferdam.bundle.manifest import schema
from kofferdam.support.errors import InputError, reading

FORMAT = 1
SAVE_AGAIN = "save the output of `kofferdam-ctl events --json`"


def _check(event: object, validator: jsonschema.Draft202012Validator) -> None:
    if not isinstance(event, dict) or not {"format", "kind"} <= event.keys():
        raise InputError(f"not an event; {SAVE_AGAIN}")
    if event["format"] != FORMAT:
        raise InputError(f"has format {event['format']!r:.20}, and this release reads {FORMAT}")
    if error := jsonschema.exceptions.best_match(validator.iter_errors(event)):
        raise InputError(f"not an event ({error.message:.100}); {SAVE_AGAIN}")


def read_events(data: bytes) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """Yield each event with its line number. The event is None if the last line is cut off."""
    validator = jsonschema.Draft202012Validator(schema("event"))
    lines = data.decode(json.detect_encoding(data), "replace").rstrip().split("\n")
    for number, line in enumerate(lines, 1):
        # Files that were joined keep their byte-order marks.
        if not (line := line.strip("\ufeff \t\r")):
            continue
        with reading(f"line {number}"):
            try:
                _check(event := json.loads(line), validator)
            except (ValueError, RecursionError):
                if not line.startswith("{"):
                    raise InputError(f"not JSON; {SAVE_AGAIN}") from None
                if number < len(lines):
                    raise InputError(
                        f"not a whole JSON object; {SAVE_AGAIN}, one event a line"
                    ) from None
                event = None
        yield number, event
