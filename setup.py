"""Map the top-level folders into the one import package. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

# kofferdam/ holds a link to each of these, so that mypy, editors and editable installs agree.
FOLDERS = {
    "kofferdam": "kofferdam",
    "kofferdam.kallsyms": "kallsyms-tools",
    "kofferdam.lifter": "lifter",
    "kofferdam.ghidra_scripts": "ghidra-scripts",
    "kofferdam.sgt": "sgt-builder",
    "kofferdam.rewriter": "rewriter",
    "kofferdam.gatekeeper": "gatekeeper-kmod",
    "kofferdam.validation": "validation",
    "kofferdam.fixtures": "fixtures",
}
SUFFIXES = ("c", "h", "S", "java", "json", "lds", "service", "sh", "toml", "config", "txt")

setup(
    packages=find_packages(include=["kofferdam", "kofferdam.*"]),
    package_dir=FOLDERS,
    include_package_data=False,
    package_data={
        "": [
            *(f"**/*.{suffix}" for suffix in SUFFIXES),
            *("py.typed", "page/*", "scripts/*", "*/Kbuild", "bochsrc"),
        ]
    },
)
