"""`kofferdam sign`, against OpenSSL, kmod and the kernel's own sign-file."""

import os
import shutil
import subprocess

import pytest

from kofferdam.bundle.manifest import Bundle
from kofferdam.bundle.sign import PIN, unsigned
from kofferdam.lifter.module import SIGNATURE_MARK
from kofferdam.support import host
from tests.harness.bundles import contents
from tests.harness.cli import assert_refused, key_pair, kofferdam

pytestmark = pytest.mark.xdist_group("sign")


@pytest.fixture
def bundle(newest, machine_for, tmp_path):
    return shutil.copytree(machine_for(newest).bundle.folder, tmp_path / "bundle")


@pytest.fixture(scope="module")
def owner(tmp_path_factory):
    return key_pair(tmp_path_factory.mktemp("keys"))


def sign(bundle, key, certificate, *more, **variables):
    arguments = ("sign", bundle, "--key", key, "--cert", certificate, *more)
    return kofferdam(*arguments, env=os.environ | variables)


def verifies(module, certificate, folder):
    image = module.read_bytes().removesuffix(SIGNATURE_MARK)
    size = int.from_bytes(image[-4:], "big")
    (folder / "content").write_bytes(image[: -12 - size])
    (folder / "signature").write_bytes(image[-12 - size : -12])
    command = "openssl cms -verify -binary -inform DER -in signature -content content -purpose any"
    trust = ("-certfile", certificate, "-CAfile", certificate)
    ran = subprocess.run([*command.split(), *trust], cwd=folder, capture_output=True, check=False)
    return ran.returncode == 0


def test_every_module_is_signed_as_sign_file_would(bundle, owner, newest, tmp_path):
    before, stranger = contents(bundle), key_pair(tmp_path, "stranger")
    assert sign(bundle, *stranger, "--hash", "sha512").returncode == 0
    assert host.run("modinfo", "-F", "sig_hashalgo", bundle / "kofferdam.ko") == "sha512\n"
    assert sign(bundle, *owner).returncode == 0
    Bundle.open(bundle)
    sign_file = next(newest.root.glob("usr/lib/linux-kbuild-*/scripts/sign-file"))
    modules = [name for name in before if name.endswith(".ko")]
    assert {"kofferdam.ko", "kofferdam_policy.ko", "kofferdam_kpatch.ko"} < set(modules)
    for name in modules:
        assert verifies(bundle / name, owner[1], tmp_path)
        (tmp_path / "theirs.ko").write_bytes(unsigned(before[name]))
        host.run(str(sign_file), "sha256", *owner, tmp_path / "theirs.ko")
        assert (bundle / name).read_bytes() == (tmp_path / "theirs.ko").read_bytes()
        assert (bundle / name).read_bytes().count(SIGNATURE_MARK) == 1
    assert not verifies(bundle / "kofferdam.ko", stranger[1], tmp_path)
    assert os.access(bundle / "kofferdam-ctl", os.X_OK)


def test_a_wrong_key_changes_nothing(bundle, owner, tmp_path):
    (key, certificate), before = owner, contents(bundle)
    other = key_pair(tmp_path, "stranger")[0]
    locked = tmp_path / "locked"
    host.run("openssl", "pkey", "-in", key, "-aes256", "-passout", "pass:word", "-out", locked)
    assert_refused(sign(bundle, other, certificate), 2, other, "the certificate's own key")
    assert_refused(sign(bundle, tmp_path / "absent", certificate), 2, "No such file")
    assert_refused(sign(bundle, key, key), 2, "not an X.509 certificate")
    assert_refused(sign(bundle, locked, certificate), 2, locked, PIN)
    assert_refused(sign(tmp_path, key, certificate), 2, "manifest.json")
    inside = kofferdam("sign", ".", "--key", key, "--cert", certificate, cwd=bundle)
    assert_refused(inside, 2, "the working folder")
    assert contents(bundle) == before
    assert sign(bundle, locked, certificate, **{PIN: "word"}).returncode == 0


@pytest.mark.deployment
def test_a_key_in_a_token(bundle, owner, tmp_path, monkeypatch):
    (tmp_path / "softhsm.conf").write_text(f"directories.tokendir = {tmp_path}\n")
    monkeypatch.setenv("SOFTHSM2_CONF", str(tmp_path / "softhsm.conf"))
    monkeypatch.setenv("PKCS11_MODULE_PATH", "/usr/lib/softhsm/libsofthsm2.so")
    pins = ("--pin", "4711", "--so-pin", "4712")
    host.run("softhsm2-util", "--init-token", "--free", "--label", "own", *pins)
    host.run(
        "softhsm2-util",
        "--import",
        owner[0],
        "--token",
        "own",
        "--label",
        "key",
        "--id",
        "01",
        *pins,
    )
    uri = "pkcs11:token=own;object=key;type=private"
    refused = sign(bundle, f"{uri};pin-value=9999", owner[1])
    assert_refused(refused, 2, "cannot sign")
    assert "9999" not in refused.stderr
    result = sign(bundle, uri, owner[1], **{PIN: "4711"})
    assert result.returncode == 0, result.stderr
    assert verifies(bundle / "kofferdam.ko", owner[1], tmp_path)
