"""Write a bundle folder and its manifest."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path

from kofferdam import __version__
from kofferdam.bundle.manifest import (
    FORMAT,
    MANIFEST,
    VIEWS,
    encode_manifest,
    read_manifest,
    sha256,
)
from kofferdam.inputs.given import Given
from kofferdam.inputs.kernel_file import KernelFile
from kofferdam.inputs.tree import ModuleTree, Source
from kofferdam.pipeline.rules import Retrofit
from kofferdam.pipeline.stages import CTL
from kofferdam.rewriter.abi import POLICY
from kofferdam.rewriter.copier.module import name_of_copy
from kofferdam.sgt.rules import CORE
from kofferdam.support import host
from kofferdam.support.errors import InputError, reading


def check_destination(folder: Path) -> None:
    """Refuse an output folder that holds anything but an earlier bundle."""
    with reading(folder):
        if folder.is_symlink() or (folder.exists() and not folder.is_dir()):
            raise InputError("exists and is not a folder; choose another -o")
        if Path.cwd().is_relative_to(folder.resolve()):
            raise InputError("is the working folder, and cannot be replaced; choose one below it")
        parent = next(path for path in folder.absolute().parents if path.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise InputError(f"{parent} is not a folder that you can write; choose another -o")
        present = {str(p.relative_to(folder)) for p in folder.rglob("*") if not p.is_dir()}
        if not present:
            return
        if MANIFEST not in present:
            raise InputError("exists and is not a bundle; choose another -o")
    if foreign := present - {MANIFEST, *read_manifest(folder)["files"]}:
        raise InputError(
            f"{folder}: {min(foreign)} is not part of that bundle; move it, or choose another -o"
        )


def _denied(result: Retrofit) -> dict[str, list[str]]:
    refused = {
        (m, gate) for policy in result.rules.compartments.values() for m, gate, _ in policy.denied
    }
    return {
        module.name: sorted(
            {g.name for i, g in enumerate(module.exits) if (module.name, i) in refused}
        )
        for module in result.sgt.modules
    }


def _copy_of(name: str, result: Retrofit) -> dict[str, str]:
    why = result.built.uncopied.get(name)
    return {"why_no_copy": why} if why else {"copy": name_of_copy(name)}


def _recorded(given: Given, image: KernelFile, tree: ModuleTree) -> dict[str, object]:
    files = {
        "kernel": image.path,
        "modules": tree.folder,
        "btf": image.types,
        "system_map": image.system_map,
    }
    found: dict[str, object] = {key: str(path.absolute()) for key, path in files.items() if path}
    return found | ({"from": [str(p.absolute()) for p in given.sources]} if given.sources else {})


def write_bundle(
    folder: Path,
    result: Retrofit,
    given: Given,
    image: KernelFile,
    tree: ModuleTree,
    sources: Mapping[str, Source],
    policy: str,
) -> None:
    files = {
        **result.built.files,
        f"{POLICY}.ko": result.policy.image,
        "policy.toml": policy.encode(),
    }
    if result.exposure:
        files[VIEWS] = json.dumps(result.exposure, indent=1).encode() + b"\n"
    isolated = {module.name for module in result.sgt.files}
    strict = {module.name for module in result.sgt.modules if module.strict}
    in_software = {m.name for m in result.sgt.modules if m.compartment.uses_software}
    # A module is attachable only if the lifter took it as it is. ftrace cannot hook a function that
    # has no symbol or is missing from its table.
    lifted = {module.name: module.lifted.module for module in result.sgt.modules}
    manifest = {
        "format": FORMAT,
        "made_by": f"kofferdam {__version__}",
        "kernel": {
            "release": image.build.release,
            "build_id": image.build.build_id,
            "tracing_breaks_stuffing": image.build.tracing_breaks_stuffing,
        },
        "inputs": _recorded(given, image, tree),
        "gatekeeper": result.built.gatekeeper_identity,
        "policy": {
            "identity": result.policy.identity,
            "functions": [
                {"module": f.module, "function": f.name, "build_id": f.build_id}
                for f in result.rules.functions
            ],
            "trusted": list(result.rules.trusted),
            "denied": _denied(result),
            "reports_doubtful": sorted(
                {CORE, *(c.name for c in result.sgt.compartments)} - result.rules.refusing
            ),
            "seals": result.seal.asks_for_keys,
            "built_in": [module.name for module in result.sgt.modules if module.built_in],
            "page_tables": result.seal.page_tables,
            "credentials": result.seal.seals_credentials,
            "sealed": sorted({seal.name for seal in result.rules.seals}),
            "summary": result.summary,
        },
        "modules": {
            name: {
                "isolated": name in isolated,
                "strict": name in strict,
                "software": name in in_software,
                "attachable": lifted.get(name, module).image == module.image,
                "build_id": module.elf.build_id,
                "depends": list(module.depends),
                "source": str(path),
                "source_sha256": sha256(module.image),
                **(_copy_of(name, result) if name in isolated else {}),
            }
            for name, (path, module) in sources.items()
        },
        "files": {name: sha256(data) for name, data in sorted(files.items())},
    }
    files[MANIFEST] = encode_manifest(manifest)
    check_destination(folder)
    with reading(folder), host.staged(folder.resolve()) as staging:
        (staging / "modules").mkdir()
        for name, data in files.items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_bytes(data)
        (staging / CTL).chmod(0o755)
