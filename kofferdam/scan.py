"""`kofferdam scan`: list the sensitive sequences in kernels, modules and folders of them."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from kofferdam.inputs.depmod import MODULE_FILE
from kofferdam.inputs.files import read_file
from kofferdam.kallsyms import elf
from kofferdam.kallsyms.compression import decompress
from kofferdam.kallsyms.kernel import parse_kernel
from kofferdam.lifter.module import parse_module
from kofferdam.lifter.sequences.sensitive import KINDS
from kofferdam.lifter.sequences.survey import Survey, survey_kernel, survey_module
from kofferdam.support import progress
from kofferdam.support.errors import InputError, KofferdamError, printable, reading

FORMAT = 1
KERNEL_FILES = ("vmlinuz", "vmlinux", "bzImage")
NEIGHBOURS = tuple(dict.fromkeys(kind.name for kind in KINDS if kind.is_neighbour))
ELF_TYPE = slice(16, 18)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]

    def unreadable(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}")

    found = (
        Path(top, name) for top, _, names in os.walk(path, onerror=unreadable) for name in names
    )
    wanted = sorted(
        p
        for p in found
        if (MODULE_FILE.fullmatch(p.name) or p.name.startswith(KERNEL_FILES)) and not p.is_symlink()
    )
    if not wanted:
        raise InputError(
            f"{path}: holds no module and no kernel; give a folder with .ko or vmlinuz files"
        )
    return wanted


def _survey(path: Path) -> Survey | KofferdamError:
    try:
        with reading(path):
            data = decompress(read_file(path))
            is_object = data.startswith(elf.MAGIC) and data[ELF_TYPE] == elf.ET_REL.to_bytes(
                2, "little"
            )
            if is_object or MODULE_FILE.fullmatch(path.name):
                return survey_module(parse_module(data))
            return survey_kernel(parse_kernel(data))
    except KofferdamError as error:
        return error


def _describe(path: Path, survey: Survey) -> dict[str, Any]:
    return {
        "path": str(path),
        "occurrences": [{**f._asdict(), "field": f.field.value} for f in survey.findings],
        "neighbours": {
            name: {
                "intended": survey.neighbours[name, True],
                "hidden": survey.neighbours[name, False],
            }
            for name in NEIGHBOURS
        },
    }


def _table(surveys: dict[Path, Survey]) -> Iterator[str]:
    for path, survey in surveys.items():
        rows = [
            (
                f"{f.section}+{f.offset:#x}",
                f"{f.function}+{f.function_offset:#x}" if f.function else "-",
                f.kind,
                ("intended" if f.intended else f"hidden ({f.field.value})")
                + ", as an alternative" * f.alternative,
                f.instruction,
            )
            for f in survey.findings
        ]
        if rows:
            yield str(path)
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            yield from ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    findings = [finding for survey in surveys.values() for finding in survey.findings]
    intended = sum(finding.intended for finding in findings)
    holding = sum(bool(survey.findings) for survey in surveys.values())
    files = f"{holding} of {len(surveys)} files"
    yield f"Sequences: {intended} intended and {len(findings) - intended} hidden, in {files}."
    counts = sum((survey.neighbours for survey in surveys.values()), Counter[tuple[str, bool]]())
    for name in NEIGHBOURS:
        yield f"Neighbour {name}: {counts[name, True]} intended and {counts[name, False]} hidden."


def scan_paths(paths: Sequence[Path], *, as_json: bool) -> int:
    """Print what was found. One unreadable file does not hide the others, but sets the status."""
    files = list(dict.fromkeys(file for path in paths for file in _files(path)))
    if len(files) == 1:
        results = [_survey(files[0])]
    else:
        with ProcessPoolExecutor(min(len(files), len(os.sched_getaffinity(0)))) as pool:
            results = list(pool.map(_survey, files, chunksize=1 + len(files) // 256))
    surveys = {file: r for file, r in zip(files, results, strict=True) if isinstance(r, Survey)}
    errors = [result for result in results if isinstance(result, KofferdamError)]
    for error in errors:
        progress.say(f"kofferdam: {error}")
    if surveys and as_json:
        described = [_describe(path, survey) for path, survey in surveys.items()]
        print(json.dumps({"format": FORMAT, "files": described, "errors": list(map(str, errors))}))
    elif surveys:
        print(*map(printable, _table(surveys)), sep="\n")
    return errors[0].status if errors else 0
