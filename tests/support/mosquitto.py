"""A real Mosquitto on loopback, and a private CA for it."""

import datetime
import getpass
import ipaddress
import socket
import subprocess

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.processes import Process, eventually, free_port, program


def accepting(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def listening(process, port):
    eventually(lambda: process.poll() is not None or accepting(port))
    assert process.poll() is None, process.output


def certificates(folder):
    """Writes ca.pem, server.pem and server.key for 127.0.0.1, and client.pem and client.key."""
    folder.mkdir(exist_ok=True)
    now, ca_key = datetime.datetime.now(datetime.UTC), ec.generate_private_key(ec.SECP256R1())
    issuer = x509.Name.from_rfc4514_string("CN=test CA")

    def issue(name, subject, public, *extensions):
        day = datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(issuer, subject, public, x509.random_serial_number(), now - day, now + day)
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(public),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
        )
        for extension in (*identifiers, *extensions):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        (folder / name).write_bytes(builder.sign(ca_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))

    signing = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
    issue("ca.pem", issuer, ca_key.public_key(), x509.BasicConstraints(ca=True, path_length=None), signing)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    for name in ("server", "client"):
        key = ec.generate_private_key(ec.SECP256R1())
        issue(f"{name}.pem", x509.Name.from_rfc4514_string(f"CN={name}"), key.public_key(), loopback)
        (folder / f"{name}.key").write_bytes(key.private_bytes(*form))
    return folder / "ca.pem"


class Mosquitto:
    def __init__(self, folder, lines, scheme="mqtt", login=None):
        self._program, self.folder, self.port, self.process = program("mosquitto"), folder, free_port(), None
        self.url = f"{scheme}://127.0.0.1:{self.port}"
        folder.mkdir()
        settings = [f"user {getpass.getuser()}", "set_tcp_nodelay true", f"allow_anonymous {str(not login).lower()}"]
        if login:
            subprocess.run([program("mosquitto_passwd"), "-b", "-c", folder / "passwords", *login], check=True)
            settings.append(f"password_file {folder / 'passwords'}")
        if scheme.startswith("ws"):
            # Mosquitto 2.0 needs a plain listener too, and binds a WebSocket one to an address only for IPv4.
            settings += [f"listener {free_port()} 127.0.0.1", f"listener {self.port} 127.0.0.1"]
            settings += ["protocol websockets", "socket_domain ipv4"]
        else:
            settings.append(f"listener {self.port} 127.0.0.1")
        if scheme in ("mqtts", "wss"):
            self.ca = certificates(folder)
            settings += [f"certfile {folder / 'server.pem'}", f"keyfile {folder / 'server.key'}"]
            settings.append(f"cafile {self.ca}")  # for `require_certificate true`
        (folder / "mosquitto.conf").write_text("\n".join([*settings, *lines, ""]))

    def start(self):
        self.process = Process([self._program, "-c", self.folder / "mosquitto.conf"], self.folder / "log")
        listening(self.process, self.port)

    def kill(self):
        self.process.crash()
