"""Open a bundle folder, and check it against its manifest."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jsonschema

from kofferdam.inputs import locate
from kofferdam.inputs.files import read_file
from kofferdam.inputs.given import Given
from kofferdam.inputs.kernel_file import KernelFile
from kofferdam.inputs.tree import ModuleTree
from kofferdam.pipeline.stages import REWRITES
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


def read_manifest(folder: Path) -> Any:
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
        manifest = read_manifest(folder)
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
