"""Open a bundle folder, and check it against its manifest."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jsonschema

from kofferdam import __version__
from kofferdam.inputs import locate
from kofferdam.inputs.given import Given
from kofferdam.inputs.kernel_file import KernelFile, read_file
from kofferdam.inputs.tree import ModuleTree, Source
from kofferdam.pipeline.rulebook import Retrofit
from kofferdam.pipeline.stages import CTL, REWRITES
from kofferdam.rewriter.abi import POLICY
from kofferdam.sgt.rules import CORE
from kofferdam.support import host
from kofferdam.support.errors import InputError, reading

FORMAT = 1
MANIFEST, SGT, VIEWS = "manifest.json", "sgt.json", "views.json"
MAKE_AGAIN = "remove the folder, and make the bundle again"
OUTDATED = (
    "an earlier release made this bundle, and its gatekeeper can corrupt data or crash a healthy "
    "machine; do not apply it, but make it again with kofferdam retrofit"
)


def schema(name: str) -> Any:
    return json.loads((host.PACKAGE / "bundle/schemas" / f"{name}.json").read_text())


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def encode_manifest(manifest: object) -> bytes:
    return json.dumps(manifest, indent=2).encode() + b"\n"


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
    if foreign := present - {MANIFEST, *_read_manifest(folder)["files"]}:
        raise InputError(
            f"{folder}: {min(foreign)} is not part of that bundle; move it, or choose another -o"
        )


def _denied(result: Retrofit) -> dict[str, list[str]]:
    refused = {
        (m, gate) for conduct in result.rules.conduct.values() for m, gate, _ in conduct.denied
    }
    return {
        module.name: sorted(
            {g.name for i, g in enumerate(module.exits) if (module.name, i) in refused}
        )
        for module in result.sgt.modules
    }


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
                "attachable": lifted.get(name, module).image == module.image,
                "build_id": module.elf.build_id,
                "depends": list(module.depends),
                "source": str(path),
                "source_sha256": sha256(module.image),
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
            (staging / name).write_bytes(data)
        (staging / CTL).chmod(0o755)


def _read_manifest(folder: Path) -> Any:
    with reading(folder / MANIFEST):
        try:
            manifest = json.loads(read_file(folder / MANIFEST))
        except ValueError as error:
            raise InputError(f"damaged ({error}); {MAKE_AGAIN}") from error
        if isinstance(manifest, dict) and manifest.get("format", FORMAT) != FORMAT:
            raise InputError(f"has format {manifest['format']!r}, and this release reads {FORMAT}")
        try:
            jsonschema.validate(manifest, schema("manifest"))
        except jsonschema.ValidationError as error:
            raise InputError(f"damaged at {error.json_path}; {MAKE_AGAIN}") from error
        return manifest


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Any

    @classmethod
    def open(cls, folder: Path) -> Bundle:
        manifest = _read_manifest(folder)
        for name, expected in manifest["files"].items():
            with reading(folder / name):
                if sha256((folder / name).read_bytes()) != expected:
                    raise InputError(
                        "damaged: its hash is not the manifest's; make the bundle again"
                    )
        return cls(folder, manifest)

    @property
    def release(self) -> str:
        return str(self.manifest["kernel"]["release"])

    @property
    def isolated(self) -> list[str]:
        return [name for name, module in self.manifest["modules"].items() if module["isolated"]]

    @property
    def needs_keys(self) -> bool:
        policy = self.manifest["policy"]
        return bool(self.isolated or policy["seals"] or policy["built_in"])

    @property
    def is_outdated(self) -> bool:
        """The first release's gatekeeper refuses every doubtful access, which can corrupt data."""
        return "reports_doubtful" not in self.manifest["policy"]

    @property
    def sealed(self) -> list[str]:
        return list(self.manifest["policy"]["sealed"])

    @property
    def functions(self) -> list[Any]:
        """The functions that have checks or blocks."""
        return list(self.manifest["policy"]["functions"])

    def _document(self, name: str) -> Any:
        with reading(self.folder / name):
            try:
                document = json.loads(read_file(self.folder / name))
                jsonschema.Draft202012Validator(schema(Path(name).stem)).validate(document)
            except (ValueError, jsonschema.ValidationError) as error:
                raise InputError("not what this release reads; make the bundle again") from error
            return document

    @cached_property
    def table(self) -> Any:
        """The contents of sgt.json."""
        return self._document(SGT)

    @property
    def rewrites(self) -> Any:
        """The rewritten instructions in rewrites.json, by module."""
        return self._document(REWRITES)["rewrites"]

    @cached_property
    def views(self) -> Any:
        """The contents of views.json, or None if no program is confined."""
        return self._document(VIEWS) if VIEWS in self.manifest["files"] else None

    @property
    def programs(self) -> list[str]:
        return list(self.views["programs"]) if self.views else []

    def _as_recorded(self, given: Given) -> Given:
        """Fill in the inputs that the user left out from the manifest, if they still exist."""
        inputs = self.manifest["inputs"]

        def kept(key: str) -> Path | None:
            return Path(inputs[key]) if key in inputs and Path(inputs[key]).exists() else None

        given = given._replace(
            btf=given.btf or kept("btf"), system_map=given.system_map or kept("system_map")
        )
        if given.sources:
            return given
        sources = tuple(filter(Path.exists, map(Path, inputs.get("from", ()))))
        if not (kernel := given.kernel or kept("kernel")) and not sources:
            raise InputError(f"{inputs['kernel']}: the bundle's kernel has moved; give --kernel")
        return given._replace(
            kernel=kernel, modules=given.modules or kept("modules"), sources=sources
        )

    def find_inputs(self, given: Given) -> tuple[KernelFile, ModuleTree]:
        """The stock files that the bundle was made from, checked against the manifest."""
        given, build_id = self._as_recorded(given), self.manifest["kernel"]["build_id"]
        image = locate.find_kernel(given, build_id)
        if image.build.build_id != build_id:
            raise InputError(
                f"{image.path}: not the build of {self.release} that the bundle is for"
            )
        tree = locate.find_modules(given, image)
        for name, module in self.manifest["modules"].items():
            source = Path(module["source"])
            if not source.is_relative_to(self.manifest["inputs"]["modules"]) and source.exists():
                tree.add(source)
            if name not in tree.paths:
                raise InputError(f"{source}: has moved; put it in the --modules folder")
            if sha256(tree.load(name).module.image) != module["source_sha256"]:
                raise InputError(
                    f"{tree.paths[name]}: not the {name} that the bundle was made from"
                )
        return image, tree
