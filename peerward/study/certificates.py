"""A private authority, and certificates that bind a key to a node id."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from peerward.core.errors import InputError
from peerward.core.files import make_folder, read_text

AUTHORITY, AUTHORITY_KEY = "authority.pem", "authority.key"
CERTIFICATE, KEY, REQUEST = "node.pem", "node.key", "node.csr"
# The authority keeps a copy of each certificate here, to revoke it after its site has lost it.
ISSUED = "issued"
LONGEST_NAME = 200
_PEM = serialization.Encoding.PEM
_load_key = partial(serialization.load_pem_private_key, password=None)
T = TypeVar("T")


def node_name(node: int) -> str:
    return f"node-{node}"


def node_of(name: str) -> int | None:
    match = re.fullmatch(r"node-(0|[1-9]\d{0,8})", name, re.ASCII)
    return int(match[1]) if match else None


@dataclass(frozen=True)
class Credentials:
    """PEM text."""

    authority: bytes
    certificate: bytes
    key: bytes

    @cached_property
    def issuer(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.authority)

    @cached_property
    def own(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.certificate)

    @cached_property
    def private_key(self) -> Any:
        return _load_key(self.key)


def signature(key: Any, purpose: bytes, data: bytes) -> bytes:
    """`purpose` keeps a signature that was made for one use from serving another."""
    if isinstance(key, rsa.RSAPrivateKey):
        return key.sign(purpose + data, padding.PKCS1v15(), hashes.SHA256())
    return key.sign(purpose + data, ec.ECDSA(hashes.SHA256()))


def has_signed(
    signer: x509.Certificate | x509.CertificateSigningRequest,
    purpose: bytes,
    data: bytes,
    signed: bytes,
) -> bool:
    key: Any = signer.public_key()
    try:
        if isinstance(key, rsa.RSAPublicKey):
            key.verify(signed, purpose + data, padding.PKCS1v15(), hashes.SHA256())
        else:
            key.verify(signed, purpose + data, ec.ECDSA(hashes.SHA256()))
    except (InvalidSignature, TypeError):
        return False
    return True


def has_issued(authority: x509.Certificate, certificate: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(authority)
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True


def read_certificate(path: Path) -> x509.Certificate:
    return _read(path, x509.load_pem_x509_certificate)


def read_key(path: Path) -> Any:
    return _read(path, _load_key)


def holder(certificate: x509.Certificate) -> int | None:
    return node_of(_common_name(certificate.subject))


def consortium_of(subject: x509.Name) -> str | None:
    """A certificate that names no consortium serves in any of its authority's."""
    names = subject.get_attributes_for_oid(NameOID.ORGANIZATION_NAME)
    return str(names[0].value) if names else None


def load_credentials(folder: Path, node: int | None) -> Credentials:
    """A site's three files, checked against each other and against its id."""
    if missing := [name for name in (AUTHORITY, CERTIFICATE, KEY) if not (folder / name).is_file()]:
        raise InputError(f"{folder} has no {', '.join(missing)}. Make them with `peerward certs`.")
    authority, certificate = (read_certificate(folder / name) for name in (AUTHORITY, CERTIFICATE))
    key = read_key(folder / KEY)
    if not has_issued(authority, certificate):
        raise InputError(f"{folder / CERTIFICATE} was not signed by {folder / AUTHORITY}.")
    if certificate.public_key() != key.public_key():
        raise InputError(f"{folder / KEY} is not the key of {folder / CERTIFICATE}.")
    if node is not None and (name := _common_name(certificate.subject)) != node_name(node):
        raise InputError(f"{folder / CERTIFICATE} is for {name!r}, and this is node {node}.")
    for name, each in ((AUTHORITY, authority), (CERTIFICATE, certificate)):
        first, last = each.not_valid_before_utc, each.not_valid_after_utc
        if not first <= datetime.now(UTC) <= last:
            raise InputError(
                f"{folder / name} is valid from {first:%Y-%m-%d} to {last:%Y-%m-%d}. "
                "Check the clock, or have a new one signed."
            )
    return Credentials(authority.public_bytes(_PEM), certificate.public_bytes(_PEM), _pem(key))


def make_authority(folder: Path, days: int = 3650) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    name = _name("peerward authority")
    certificate = (
        _builder(name, name, key.public_key(), days)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_key_usage(signs_certificates=True), critical=True)
        .sign(key, hashes.SHA256())
    )
    _write(folder, {AUTHORITY_KEY: _pem(key), AUTHORITY: certificate.public_bytes(_PEM)})


def make_request(folder: Path, node: int, consortium: str | None = None) -> None:
    """A key that stays in `folder`, and a request to send to the authority."""
    key = ec.generate_private_key(ec.SECP256R1())
    builder = x509.CertificateSigningRequestBuilder().subject_name(
        _name(node_name(node), consortium)
    )
    _write(folder, {KEY: _pem(key), REQUEST: builder.sign(key, hashes.SHA256()).public_bytes(_PEM)})


def make_key(folder: Path) -> None:
    _write(folder, {KEY: _pem(ec.generate_private_key(ec.SECP256R1()))})


def request_of(key: Any) -> str:
    """A request in PEM that leaves the node's id to the authority."""
    builder = x509.CertificateSigningRequestBuilder().subject_name(_name("peerward site"))
    return builder.sign(key, hashes.SHA256()).public_bytes(_PEM).decode()


def pem_of(certificate: x509.Certificate) -> str:
    return certificate.public_bytes(_PEM).decode()


def sign(
    authority: Path,
    request: Path,
    node: int,
    out: Path,
    days: int = 365,
    consortium: str | None = None,
) -> x509.Certificate:
    """The signer says which node the request's key is for, and in which consortium. Where it names
    none, that of the request holds, since a name can only narrow where a certificate serves."""
    asked = _read(request, x509.load_pem_x509_csr)
    name = node_name(node)
    if not asked.is_signature_valid:
        raise InputError(f"{request} was changed after it was made. Ask the site for a new one.")
    if (wanted := _common_name(asked.subject)) != name:
        raise InputError(f"{request} asks to be {wanted!r}, not {name}. Check who sent it.")
    asked_for = consortium_of(asked.subject)
    if consortium and asked_for not in (None, consortium):
        raise InputError(
            f"{request} asks to join {asked_for!r}, not {consortium!r}. Check who sent it."
        )
    certificate = issue(authority, asked.public_key(), node, days, consortium or asked_for)
    issuer = read_certificate(authority / AUTHORITY)
    _write(out, {CERTIFICATE: certificate.public_bytes(_PEM), AUTHORITY: issuer.public_bytes(_PEM)})
    return certificate


def issue(
    authority: Path, public_key: Any, node: int, days: int, consortium: str | None
) -> x509.Certificate:
    issuer, key = read_certificate(authority / AUTHORITY), read_key(authority / AUTHORITY_KEY)
    name = node_name(node)
    subject = _name(name, consortium)
    usage = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    certificate = (
        _builder(subject, issuer.subject, public_key, days)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .add_extension(x509.ExtendedKeyUsage(usage), critical=False)
        .add_extension(_key_usage(signs_certificates=False), critical=True)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key()), critical=False
        )
        .sign(key, hashes.SHA256())
    )
    serial = f"{certificate.serial_number:x}"
    # An authority on read-only media still signs.
    with suppress(InputError, OSError):
        _write(authority / ISSUED, {f"{name}-{serial}.pem": certificate.public_bytes(_PEM)})
    return certificate


def make_cluster(out: Path, nodes: int, days: int = 365, consortium: str | None = None) -> None:
    """`authority/`, and a folder `node-<id>/` for each node."""
    make_authority(out / "authority")
    for node in range(nodes):
        folder = out / node_name(node)
        make_request(folder, node, consortium)
        sign(out / "authority", folder / REQUEST, node, folder, days)


def _name(common: str, consortium: str | None = None) -> x509.Name:
    parts = [x509.NameAttribute(NameOID.COMMON_NAME, common)]
    if consortium is not None:
        if not 0 < len(consortium) <= LONGEST_NAME:
            raise InputError(f"A consortium's name has from 1 to {LONGEST_NAME} characters.")
        parts.insert(0, x509.NameAttribute(NameOID.ORGANIZATION_NAME, consortium))
    return x509.Name(parts)


def _common_name(name: x509.Name) -> str:
    return ",".join(str(part.value) for part in name.get_attributes_for_oid(NameOID.COMMON_NAME))


def _builder(subject: x509.Name, issuer: x509.Name, key: Any, days: int) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    first, last = now - timedelta(days=1), now + timedelta(days=days)  # Sites' clocks differ.
    builder = x509.CertificateBuilder(
        issuer, subject, key, x509.random_serial_number(), first, last
    )
    return builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)


def _key_usage(signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        encipher_only=False,
        decipher_only=False,
    )


def _pem(key: Any) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _read(path: Path, load: Callable[[bytes], T]) -> T:
    text = read_text(path, 1 << 16)
    try:
        return load(text.encode())
    except (ValueError, TypeError):
        raise InputError(
            f"{path} is not the PEM file that `peerward certs` writes there."
        ) from None


def _write(folder: Path, files: dict[str, bytes]) -> None:
    make_folder(folder)
    new = {folder / name: content for name, content in files.items()}
    for path, content in new.items():
        if path.exists() and path.read_bytes() != content:
            raise InputError(f"{path} already exists and is never overwritten. Use a new folder.")
    for path, content in new.items():
        mode = 0o600 if path.suffix == ".key" else 0o644
        with open(path, "wb", opener=partial(os.open, mode=mode)) as file:
            file.write(content)
