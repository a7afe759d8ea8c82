"""Client certificates and proxies, against real Mosquitto, tinyproxy and microsocks."""

import stat

import pytest
from cryptography.hazmat.primitives import serialization

from fedmlx import Agent, FedmlxError
from fedmlx.concurrency import race
from fedmlx.protocol.invites import BrokerAccess, Invite
from fedmlx.transport.mqtt import MqttLink
from fedmlx.transport.route import Route
from tests.end_to_end.conftest import golden  # noqa: F401
from tests.end_to_end.test_service import CODE, machine  # noqa: F401
from tests.support import linear
from tests.support.counting import Counting
from tests.support.mosquitto import certificates, listening
from tests.support.processes import free_port, program
from tests.support.rig import until

PASSWORD = "hush-hush"
DEMANDING = "require_certificate true"


@pytest.fixture
def proxy(processes):
    """`proxy(scheme, *lines)` starts one that asks for the login of `me`, and gives its HOST:PORT."""

    def start(scheme, *lines, password=PASSWORD):
        port = free_port()
        if scheme == "http":
            settings = [f"Port {port}", "Listen 127.0.0.1", f"BasicAuth me {password}", *lines, ""]
            (path := processes.folder / "tinyproxy.conf").write_text("\n".join(settings))
            command = [program("tinyproxy"), "-d", "-c", path]
        else:
            command = [program("microsocks"), "-i", "127.0.0.1", "-p", port, "-u", "me", "-P", password]
        start.process = processes.spawn(command)
        listening(start.process, port)
        return f"127.0.0.1:{port}"

    return start


def identity(folder):
    return {"cert_file": folder / "client.pem", "key_file": folder / "client.key"}


def link(url, ca=None, cert_file=None, key_file=None, proxy=None):
    return MqttLink(BrokerAccess(url, ca=ca and ca.read_text()), route=Route.checked(cert_file, key_file, proxy))


@pytest.mark.parametrize(("scheme", "password", "written"), [("http", PASSWORD, PASSWORD), ("socks5", "a/@", "a%2F@")])
async def test_a_federation_runs_with_certificates_through_a_proxy(
    tmp_path, mosquitto, proxy, scheme, password, written
):
    broker = mosquitto(DEMANDING, scheme="mqtts")
    route = identity(broker.folder) | {"proxy": f"{scheme}://me:{written}@{proxy(scheme, password=password)}"}
    (bundle := tmp_path / "bundle.pem").write_text(broker.ca.read_text() + route["key_file"].read_text())
    invite = await Counting(tmp_path, size=200_000).run({"url": broker.url, "ca_file": bundle, **route}, **route)
    tunnel = {"http": "CONNECT 127.0.0.1", "socks5": "connected to 127.0.0.1"}[scheme]
    assert proxy.process.output.count(f"{tunnel}:{broker.port}") >= 3
    assert Invite.decode(invite).broker == BrokerAccess(broker.url, ca=broker.ca.read_text().strip())
    assert "PRIVATE KEY" not in (tmp_path / "a/brokers.json").read_text()


async def test_one_file_may_hold_the_certificate_and_its_key(tmp_path, mosquitto):
    broker = mosquitto(DEMANDING, scheme="mqtts")
    (both := tmp_path / "both.pem").write_text("".join(path.read_text() for path in identity(broker.folder).values()))
    served = link(broker.url, broker.ca, both)
    await race(served.run(), served.inbox.get())


@pytest.mark.parametrize(
    ("cert", "key", "message"),
    [
        ("missing.pem", "client.key", "cannot read the client certificate, .*missing.pem: No such file"),
        ("client.pem", "missing.key", "cannot read the certificate's key, .*missing.key: No such file"),
        ("client.pem", "server.key", "server.key does not belong to the first certificate in .*client.pem"),
        ("client.pem", "encrypted.key", "encrypted.key is encrypted.*openssl pkey"),
        ("client.key", "client.pem", "client.key holds no certificate in PEM form"),
        ("client.pem", None, "client.pem holds no private key.*--key-file"),
        (None, "client.key", "--key-file needs a --cert-file"),
    ],
)
def test_a_mistake_in_the_files_is_named_before_anything_starts(tmp_path, cert, key, message):
    certificates(tmp_path)
    plain = serialization.load_pem_private_key((tmp_path / "client.key").read_bytes(), None)
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"x"))
    (tmp_path / "encrypted.key").write_bytes(plain.private_bytes(*form))
    with pytest.raises(FedmlxError, match=message):
        Agent(linear.task, [], invite=CODE, cert_file=cert and tmp_path / cert, key_file=key and tmp_path / key)


async def test_a_certificate_that_is_missing_or_from_another_ca_is_named(tmp_path, mosquitto):
    broker = mosquitto(DEMANDING, scheme="mqtts")
    with pytest.raises(FedmlxError, match=r"demands a client certificate.*--cert-file"):
        await link(broker.url, broker.ca).run()
    with pytest.raises(FedmlxError, match=r"refused the client certificate in .*a CA that the broker trusts"):
        await link(broker.url, broker.ca, **identity(certificates(tmp_path / "other").parent)).run()


@pytest.mark.parametrize("scheme", ["http", "socks5"])
async def test_a_login_that_the_proxy_refuses_is_named_without_its_password(mosquitto, proxy, scheme):
    url, address = mosquitto().url, proxy(scheme)
    for login, who in (("me:hush-wrong@", "the login of 'me'"), ("", "a connection with no login")):
        with pytest.raises(FedmlxError, match=f"the proxy at {scheme}://{address} refused {who}") as raised:
            await link(url, proxy=f"{scheme}://{login}{address}").run()
        assert "hush" not in str(raised.value)


async def test_a_port_that_the_proxy_forbids_is_named(mosquitto, proxy):
    with pytest.raises(FedmlxError, match=r"forbids a connection to the broker.*port 443"):
        await link(mosquitto().url, proxy=f"http://me:{PASSWORD}@{proxy('http', 'ConnectPort 443')}").run()


@pytest.mark.parametrize(
    ("scheme", "running", "message"),
    [
        ("http", None, "cannot reach the proxy at http://127.0.0.1"),
        ("http", "http", "cannot reach the broker at"),
        ("socks5", "socks5", "cannot reach the broker at"),
        ("http", "socks5", "the choice of http:// or socks5://"),
    ],
)
async def test_a_proxy_that_leads_nowhere_is_named_and_tried_again(proxy, caplog, scheme, running, message):
    address = proxy(running) if running else f"127.0.0.1:{free_port()}"
    waiting = link(f"mqtt://127.0.0.1:{free_port()}", proxy=f"{scheme}://me:{PASSWORD}@{address}")
    await race(waiting.run(), until(lambda: "Trying again" in caplog.text))
    assert message in caplog.text and f"the proxy at {scheme}://{address}" in caplog.text
    assert PASSWORD not in caplog.text


@pytest.mark.parametrize("url", ["me:hush@p:1", "https://me:hush@p", "http://me:hush#1@p", "http://me:12/hush@p"])
def test_a_bad_proxy_address_is_refused_without_being_quoted(url):
    with pytest.raises(FedmlxError, match="--proxy must be like") as raised:
        Agent(linear.task, [], invite=CODE, proxy=url)
    assert "hush" not in str(raised.value)


def test_the_doctor_takes_the_certificate_and_the_proxy(mosquitto, proxy, processes):
    broker = mosquitto(DEMANDING, scheme="mqtts")
    invite = Invite(BrokerAccess(broker.url, ca=broker.ca.read_text()), bytes(64), b"").encode()
    flags = [f"--{name.replace('_', '-')}={path}" for name, path in identity(broker.folder).items()]
    report = processes.output("doctor", "--invite", invite, *flags, f"--proxy=http://me:{PASSWORD}@{proxy('http')}")
    assert "ms there and back" in report and f"CONNECT 127.0.0.1:{broker.port}" in proxy.process.output


def test_a_service_keeps_both_and_shows_the_proxys_password_to_nobody(machine):  # noqa: F811
    certificates(machine.folder)
    url = f"http://me:{PASSWORD}@127.0.0.1:1"
    machine.install("--cert-file=client.pem", "--key-file=client.key", f"--proxy={url}")
    (unit,) = machine.units()
    (command,) = [line for line in unit.read_text().splitlines() if line.startswith("ExecStart=")]
    assert '"--cert-file=client.pem" "--key-file=client.key"' in command and PASSWORD not in command
    assert f'Environment="FEDMLX_PROXY={url}"' in unit.read_text() and stat.S_IMODE(unit.stat().st_mode) == 0o600
    with pytest.raises(FedmlxError, match="--proxy must be like"):  # so the command does read it from there
        machine.install(FEDMLX_PROXY="nonsense")
