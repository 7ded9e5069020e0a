"""The commands that get things ready for a target: sign and ctl."""

from __future__ import annotations

from pathlib import Path

import click

from kofferdam.cli.options import PATH, OnceCommand, open_bundle
from kofferdam.support.errors import printable, reading


@click.command(cls=OnceCommand)
@click.argument("bundle", type=PATH)
@click.option(
    "--key", required=True, metavar="KEY", help="The private key: a PEM file, or a PKCS#11 URI."
)
@click.option(
    "--cert", type=PATH, required=True, metavar="CERT", help="The key's certificate, as PEM or DER."
)
@click.option(
    "--hash",
    "digest",
    type=click.Choice(["sha256", "sha384", "sha512"]),
    default="sha256",
    show_default=True,
    help="A hash that the kernel has built in.",
)
def sign(bundle: Path, key: str, cert: Path, digest: str) -> None:
    """Sign every module of a bundle, for kernels that load only signed ones."""
    from kofferdam.bundle.sign import CERTIFICATE, sign_bundle

    open_bundle(bundle)
    count = sign_bundle(bundle, key, cert, digest)
    click.echo(
        printable(f"Signed {count} modules. Each target must have {bundle / CERTIFICATE} enrolled.")
    )


@click.command(cls=OnceCommand)
@click.option("-o", "--output", type=PATH, required=True, metavar="FILE", help="The file to write.")
def ctl(output: Path) -> None:
    """Write kofferdam-ctl alone, to run collect on a target that has no bundle yet."""
    from kofferdam.rewriter.monitor.build import build_ctl
    from kofferdam.support import host

    program = build_ctl()
    with reading(output):
        host.replace_file(output, program)
        if output.is_file():
            output.chmod(0o755)
