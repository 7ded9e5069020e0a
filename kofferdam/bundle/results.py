"""Save what `validate` and `bench` found, and read it again."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jsonschema

from kofferdam import __version__
from kofferdam.bundle.manifest import Bundle, schema
from kofferdam.inputs.files import read_file
from kofferdam.support import host
from kofferdam.support.errors import InputError, reading

FORMAT = 1
KINDS = ("validate", "bench")
SUFFIX = ".json"
LARGEST = 1 << 64


def heading(kind: str, bundle: Bundle) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "kind": kind,
        "made_by": f"kofferdam {__version__}",
        "bundle": {
            "kernel": bundle.release,
            "gatekeeper": bundle.manifest["gatekeeper"],
            "policy": bundle.manifest["policy"]["identity"],
        },
    }


def file_for(kind: str, results: Path) -> Path:
    """RESULTS is a folder that both commands can share, unless its name ends in .json."""
    is_file = not results.is_dir() and (results.suffix == SUFFIX or results.exists())
    return results if is_file else results / f"{kind}{SUFFIX}"


def check_destination(file: Path, bundle: Bundle, *inputs: Path) -> None:
    """Refuse an unusable output file before the work starts, since that can take minutes."""
    with reading(file):
        if file.is_dir():
            raise InputError("is a folder; name a file")
        if file.resolve() in (path.resolve() for path in inputs):
            raise InputError("this is an input; choose another place")
        if file.resolve().is_relative_to(bundle.folder.resolve()):
            raise InputError("lies in the bundle; choose another place")
        if file.exists() and not file.is_file():
            return
        parent = next(path for path in file.absolute().parents if path.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise InputError(f"{parent} is not a folder that you can write; choose another place")


def write(file: Path, content: bytes) -> None:
    with reading(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        host.replace_file(file, content)


def encode(document: dict[str, Any]) -> bytes:
    return json.dumps(document, indent=1).encode() + b"\n"


def _bounded(number: float) -> float:
    if abs(number) >= LARGEST:
        raise InputError("holds a number that no run can give; run validate or bench again")
    return number


def parse(data: bytes) -> dict[str, Any]:
    try:
        document = json.loads(
            data,
            parse_constant=int,
            parse_int=lambda text: _bounded(int(text)),
            parse_float=lambda text: _bounded(float(text)),
        )
    except ValueError as error:
        raise InputError("not JSON; give what validate or bench wrote with -o") from error
    if not isinstance(document, dict) or document.get("kind") not in KINDS:
        raise InputError("not the results of validate or bench; give what they wrote with -o")
    if document.get("format") != FORMAT:
        raise InputError(f"has format {document.get('format')!r}, and this release reads {FORMAT}")
    try:
        jsonschema.validate(document, schema(document["kind"]))
    except jsonschema.ValidationError as error:
        raise InputError(f"damaged at {error.json_path}; run {document['kind']} again") from error
    return document


def files_in(results: Path) -> Iterator[Path]:
    if not results.is_dir():
        yield results
        return
    found = [file for kind in KINDS if (file := file_for(kind, results)).exists()]
    if not found:
        raise InputError(f"{results}: holds no results; give it to validate or bench as -o first")
    yield from found


def read(locations: Sequence[Path], bundle: Bundle) -> dict[str, dict[str, Any]]:
    """Read results by kind. Refuse another bundle's, which would vouch for code they never ran."""
    found = {}
    for file in (file for location in locations for file in files_in(location)):
        with reading(file):
            document = parse(read_file(file))
            kind = document["kind"]
            if document["bundle"] != heading(kind, bundle)["bundle"]:
                raise InputError(f"is for another bundle; run {kind} on {bundle.folder}")
            if kind in found:
                raise InputError(f"a second set of {kind} results; give only one")
        found[kind] = document
    return found
