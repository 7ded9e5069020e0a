"""Map the top-level folders into the one import package. The rest is in pyproject.toml."""

from setuptools import setup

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

setup(
    packages=list(FOLDERS),
    package_dir=FOLDERS,
    include_package_data=False,
    package_data={
        "": ["*.c", "*.h", "*.S", "*.java", "*.lds", "*.service", "*.sh", "*.toml"],
        "kofferdam": ["py.typed", "schemas/*.json", "page/*"],
        "kofferdam.fixtures": [
            "Kbuild",
            "*.config",
            "*.txt",
            "policies/*.toml",
            "*/Kbuild",
            "*/*.[ch]",
        ],
        "kofferdam.validation": ["bochsrc", "workloads/*"],
    },
)
