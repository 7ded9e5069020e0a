"""Run `kofferdam` as a user does, and check what it prints."""

import json
import resource
import subprocess
import sys
from functools import cache

import jsonschema

from kofferdam.bundle.manifest import schema
from kofferdam.support import host

MEMORY_CAP = 768 << 20


def kofferdam(*arguments, **settings):
    command = [sys.executable, "-m", "kofferdam", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **settings)


def capped(*arguments):
    return kofferdam(
        *arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP,) * 2)
    )


def assert_refused(result, status, *words):
    """An error is one line that names its cause, after any lines of progress."""
    lines = [line for line in result.stderr.splitlines() if not line.startswith("[")]
    assert (result.returncode, len(lines), result.stdout) == (status, 1, ""), result.stderr
    for word in words:
        assert str(word) in lines[0]


@cache
def _validator(name):
    jsonschema.Draft202012Validator.check_schema(schema(name))
    return jsonschema.Draft202012Validator(schema(name))


def document(text, name):
    """Parse JSON, which must fit the schema of that name."""
    found = json.loads(text)
    _validator(name).validate(found)
    return found


def key_pair(folder, name="owner"):
    """A key and its certificate, for `kofferdam sign`, made as the docs say."""
    key, certificate = folder / f"{name}.key", folder / f"{name}.pem"
    host.run(
        *("openssl", "req", "-new", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "3650"),
        *("-subj", f"/CN={name}/", "-keyout", key, "-out", certificate),
    )
    return key, certificate
