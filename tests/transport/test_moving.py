"""Failover within a cluster, and moves to another broker."""

import json
import stat

import msgspec
import pytest

from fedmlx import FedmlxError
from fedmlx.client.home import Home
from fedmlx.client.known_brokers import KnownBrokers
from fedmlx.concurrency import race
from fedmlx.protocol.invites import BrokerAccess, Invite
from fedmlx.transport import mqtt
from fedmlx.transport.link import Status
from fedmlx.transport.mqtt import MqttLink
from tests.support import nats
from tests.support.counting import Counting
from tests.support.processes import free_port
from tests.support.rig import until

A, B, OWN = (BrokerAccess(f"mqtt://{host}:1883") for host in ("a", "b", "own"))


def nowhere():
    return f"mqtt://127.0.0.1:{free_port()}"


def remembered(home):
    return [broker["url"] for broker in json.loads((home / "brokers.json").read_text())["brokers"]]


async def test_a_run_on_a_nats_cluster_outlives_the_node_in_use(tmp_path, processes, caplog):
    nodes = nats.cluster(processes)

    def kill_the_coordinators_node(number):
        if number == 3 and all(node.poll() is None for node in nodes.values()):
            nodes[in_use()].crash()

    fleet = Counting(tmp_path, size=200_000, training=kill_the_coordinators_node)
    async with fleet.coordinator({"url": list(nodes)}, total=5) as coordinator:

        def in_use():
            return coordinator._daemon.link.brokers[0].url

        async with fleet.agents(await coordinator.invite(uses=2)) as agents:
            assert await fleet.finish(coordinator, agents) == 5
    (killed,) = [url for url, node in nodes.items() if node.poll() is not None]
    assert f"lost the broker at {killed}" in caplog.text and in_use() != killed


async def test_the_embedded_broker_can_have_several_addresses(tmp_path):
    port = free_port()
    urls = [nowhere(), f"mqtt://127.0.0.1:{port}"]
    await Counting(tmp_path).run({"listen": f"127.0.0.1:{port}", "url": urls})
    assert remembered(tmp_path / "a") == urls[::-1]


@pytest.mark.parametrize("old_one", ["embedded", "left running"])
async def test_members_follow_to_a_broker_with_another_login_and_ca(tmp_path, mosquitto, monkeypatch, old_one):
    monkeypatch.setattr(mqtt, "FAIR_WHILE", 0)
    broker, fleet = mosquitto(scheme="mqtts", login=("fleet", "sesame")), Counting(tmp_path)
    (tmp_path / "password").write_text("sesame")
    new = {"url": broker.url, "username": "fleet", "password_file": tmp_path / "password", "ca_file": broker.ca}
    old = {"listen": f"127.0.0.1:{free_port()}"} if old_one == "embedded" else {"url": mosquitto().url}
    async with fleet.coordinator(old, total=1) as coordinator:
        invite = await coordinator.invite(uses=2)
    async with fleet.agents(invite, stay=True):
        for total, settings in enumerate([old | {"next": new}, new], start=1):
            async with fleet.coordinator(settings | {"heartbeat": 0.5}, total, stay=True) as coordinator:
                assert await fleet.finish(coordinator) == total
    assert remembered(tmp_path / "a") == [broker.url]
    assert stat.S_IMODE((tmp_path / "a/brokers.json").stat().st_mode) == 0o600
    async with fleet.coordinator(new, total=3) as coordinator, fleet.agents(invite) as agents:
        assert await fleet.finish(coordinator, agents) == 3


@pytest.mark.parametrize("order", [1, -1])
async def test_a_refusal_from_the_start_is_an_error_once_every_address_was_tried(mosquitto, order):
    locked = mosquitto(login=("fleet", "right"))
    first, second = [locked.url, nowhere()][::order]
    with pytest.raises(FedmlxError, match=f"{locked.url} refused the login of 'fleet'"):
        await MqttLink(BrokerAccess(first, "fleet", "wrong", other_urls=(second,))).run()


async def comes_up(link):
    await race(link.run(), link.inbox.get())
    return link.brokers[0].url


async def test_a_node_that_refuses_is_passed_over_for_one_that_serves(mosquitto):
    locked, serving = mosquitto(login=("fleet", "right")), mosquitto()
    assert await comes_up(MqttLink(BrokerAccess(locked.url, other_urls=(serving.url,)))) == serving.url


async def test_a_next_broker_that_is_not_ready_does_not_end_the_wait_for_the_present_one(mosquitto, caplog):
    present, locked = mosquitto(), mosquitto(login=("fleet", "right"))
    present.kill()
    link = MqttLink([BrokerAccess(present.url), BrokerAccess(locked.url, "fleet", "not yet")])

    async def mend():
        await until(lambda: "refused the login" in caplog.text)
        present.start()
        await link.inbox.get()

    await race(link.run(), mend())
    assert link.brokers[0].url == present.url


async def test_a_link_moves_on_only_after_a_fair_while_and_only_if_there_is_another_address(mosquitto, monkeypatch):
    one, other = BrokerAccess(mosquitto().url), BrokerAccess(mosquitto().url)
    link = MqttLink(one)
    link.subscribe("t")

    async def stays(brokers, fair_while):
        monkeypatch.setattr(mqtt, "FAIR_WHILE", fair_while)
        link.brokers = brokers
        link.move_on()
        for _ in range(50):  # far more turns of the loop than it takes to leave
            link.publish("t", b"still here")
            if await link.inbox.get() is Status.DOWN:
                return False
        return True

    async def check():
        assert await link.inbox.get() is Status.UP
        assert await stays([one], fair_while=0) and await stays([one, other], fair_while=3600)
        assert not await stays([one, other], fair_while=0)
        assert await link.inbox.get() is Status.UP and link.brokers == [other, one]

    await race(link.run(), check())


def known(folder, access, secret=b"first", coordinator=bytes(64)):
    home = Home(folder, durable=False)
    return KnownBrokers(home, home.draft(Invite(access, coordinator, secret), "a"))


def test_a_members_own_address_stays_first_and_outlasts_announcements(tmp_path):
    known(tmp_path, OWN).learn([A], working=OWN)
    assert known(tmp_path, OWN).brokers == [OWN, A]
    known(tmp_path, OWN).learn([B], working=B)
    assert known(tmp_path, OWN).brokers == [B, OWN]


def test_a_new_invite_goes_first_and_another_federations_learns_nothing(tmp_path):
    known(tmp_path, A).learn([A, B], working=B)
    assert known(tmp_path, A).brokers == [B, A]
    assert known(tmp_path, OWN, b"second").brokers == [OWN, A, B]
    assert known(tmp_path, OWN, coordinator=bytes([1]) * 64).brokers == [OWN]


def test_an_announcement_is_not_followed_from_tls_to_plain_text_or_to_an_unknown_scheme(tmp_path, caplog):
    secure = BrokerAccess("mqtts://a:8883", "fleet", "sesame")
    announced = BrokerAccess("mqtt://b:1883", "fleet", "sesame", other_urls=("quic://b:1", "wss://b:443"))
    known(tmp_path, secure).learn([announced], working=secure)
    assert remembered(tmp_path) == ["mqtts://a:8883", "wss://b:443"]
    assert "mqtt://b:1883: it has no TLS" in caplog.text and "quic://b:1: this release cannot" in caplog.text


@pytest.mark.parametrize(
    "damage", [lambda data: data[:40], lambda data: b"\xff", lambda data: data.replace(b"//", b"")]
)
def test_a_damaged_list_is_named_and_learnt_again(tmp_path, caplog, damage):
    known(tmp_path, A).learn([B], working=A)
    (path := tmp_path / "brokers.json").write_bytes(damage(path.read_bytes()))
    again = known(tmp_path, A)
    assert again.brokers == [A] and f"cannot read {path}" in caplog.text
    again.learn([B], working=A)
    assert remembered(tmp_path) == [A.url, B.url]


def test_the_first_release_reads_the_first_address_and_writes_what_is_still_read():
    fields = {"url": "mqtts://a:8883", "username": "u", "password": "p", "ca": "PEM"}
    released = msgspec.defstruct("BrokerAccess", list(fields))
    access = BrokerAccess(**fields, alpn="mqtt", other_urls=("mqtts://b:8883",), max_rate=10)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(access), type=released) == released(**fields)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(fields), type=BrokerAccess) == BrokerAccess(**fields)
