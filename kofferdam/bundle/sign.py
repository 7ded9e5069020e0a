"""`kofferdam sign`: give each module of a bundle the signature that the kernel's loader checks."""

from __future__ import annotations

import os
import shutil
import struct
from dataclasses import dataclass
from pathlib import Path

from kofferdam.bundle.manifest import MANIFEST, Bundle, encode_manifest, sha256
from kofferdam.inputs.files import read_file
from kofferdam.lifter.module import SIGNATURE_MARK
from kofferdam.support import host
from kofferdam.support.errors import InputError, UnsupportedError, reading

# struct module_signature. A PKCS#7 signature fills in only id_type and sig_len.
TRAILER = struct.Struct(">2xB5xI")
PKCS7 = 2
CERTIFICATE = "signer.der"
# kofferdam-ctl offers this signed file to the kernel, to learn whether the key is trusted. It is
# not a module, but is long enough for an ELF header, so the kernel goes on to check its signature.
PROBE = "signed.probe"
PROBE_TEXT = b"Kofferdam asks whether its key is trusted.\n".ljust(128, b"\n")
# The variable in which the kernel's own build takes a passphrase or a PIN.
PIN = "KBUILD_SIGN_PIN"
TOKEN = "pkcs11:"


def unsigned(image: bytes) -> bytes:
    """Strip every signature from a module. The kernel would check only the last."""
    while image.endswith(SIGNATURE_MARK):
        end = len(image) - len(SIGNATURE_MARK) - TRAILER.size
        image = image[: max(end - TRAILER.unpack_from(image, end)[1], 0)]
    return image


@dataclass(frozen=True)
class _Signer:
    folder: Path
    key: str
    digest: str

    def _openssl(self, *arguments: str) -> str:
        return host.run("openssl", *arguments, cwd=self.folder)

    def take_certificate(self, path: Path) -> bytes:
        """Read a PEM or DER certificate, and return it as DER, which mokutil takes."""
        with reading(path):
            data = read_file(path)
        (self.folder / "given").write_bytes(data)
        host.require("openssl")
        try:
            form = "PEM" if b"-----BEGIN" in data else "DER"
            self._openssl("x509", "-inform", form, "-in", "given", "-out", "signer.pem")
        except UnsupportedError as error:
            raise InputError(
                f"{path}: not an X.509 certificate; give the key's, as PEM or DER"
            ) from error
        self._openssl("x509", "-in", "signer.pem", "-outform", "DER", "-out", CERTIFICATE)
        return (self.folder / CERTIFICATE).read_bytes()

    def _ways_to_key(self) -> list[tuple[str, ...]]:
        """The OpenSSL arguments to try. A token needs an engine or, in newer ones, a provider."""
        if not self.key.startswith(TOKEN):
            return [("-inkey", str(Path(self.key).absolute()))]
        ways = (
            ("-engine", "pkcs11", "-keyform", "engine"),
            ("-provider", "pkcs11", "-provider", "default"),
        )
        return [(*way, "-inkey", self.key) for way in ways]

    def sign(self, image: bytes) -> bytes:
        (self.folder / "content").write_bytes(content := unsigned(image))
        # With no passphrase given, fail rather than ask once for each module.
        secret = f"env:{PIN}" if PIN in os.environ else "pass:"
        how = ("-binary", "-nocerts", "-noattr", "-md", self.digest, "-outform", "DER")
        files = ("-signer", "signer.pem", "-in", "content", "-out", "signature")
        failures = []
        for way in self._ways_to_key():
            try:
                self._openssl("cms", "-sign", *how, "-passin", secret, *way, *files)
                break
            except UnsupportedError as error:
                failures.append(error)
        else:
            # A URI can hold the PIN, and OpenSSL repeats it.
            name = self.key.partition("?")[0].partition("pin-value")[0]
            cause = str(failures[0]).replace(self.key, name)
            raise InputError(
                f"{name}: cannot sign ({cause}); give the certificate's own key, "
                f"with any passphrase or PIN in {PIN}"
            )
        self._verify()
        signature = (self.folder / "signature").read_bytes()
        return content + signature + TRAILER.pack(PKCS7, len(signature)) + SIGNATURE_MARK

    def _verify(self) -> None:
        how = ("-binary", "-noverify", "-inform", "DER", "-certfile", "signer.pem")
        files = ("-in", "signature", "-content", "content", "-out", os.devnull)
        self._openssl("cms", "-verify", *how, *files)


def sign_bundle(folder: Path, key: str, certificate: Path, digest: str) -> int:
    """Sign every module or, on failure, none. Return how many were signed."""
    bundle = Bundle.open(folder)
    if Path.cwd().is_relative_to(folder.resolve()):
        raise InputError(f"{folder}: is the working folder, and is replaced; sign it from outside")
    if not key.startswith(TOKEN):
        with reading(key):
            read_file(Path(key))
    modules = [name for name in bundle.manifest["files"] if name.endswith(".ko")]
    with host.scratch() as scratch:
        signer = _Signer(scratch, key, digest)
        files = {CERTIFICATE: signer.take_certificate(certificate), PROBE: signer.sign(PROBE_TEXT)}
        files |= {name: signer.sign((folder / name).read_bytes()) for name in modules}
    hashes = bundle.manifest["files"] | {name: sha256(data) for name, data in files.items()}
    signature = {"certificate": CERTIFICATE, "hash": digest}
    files[MANIFEST] = encode_manifest(
        bundle.manifest | {"files": dict(sorted(hashes.items())), "signature": signature}
    )
    with reading(folder), host.staged(folder.resolve()) as staging:
        shutil.copytree(folder, staging, symlinks=True, dirs_exist_ok=True)
        for name, data in files.items():
            (staging / name).unlink(missing_ok=True)
            (staging / name).write_bytes(data)
    return len(modules)
