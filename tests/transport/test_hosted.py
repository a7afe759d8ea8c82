"""Living within what hosted brokers allow: a rate, no order, late subscriptions and ALPN."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmlx.cli.commands import doctor
from fedmlx.concurrency import race
from fedmlx.protocol.invites import BrokerAccess, Invite
from fedmlx.transport.link import Status
from fedmlx.transport.mqtt import MqttLink
from fedmlx.transport.pacing import Pacer
from fedmlx.transport.route import Route
from tests.support.counting import Counting
from tests.support.hosted import Hosted
from tests.support.mosquitto import certificates
from tests.support.rig import until


def paced(rate):
    pacer = Pacer()
    pacer.set_rate(rate, now=0)
    pacer.reset()
    return pacer


@given(st.floats(1, 12), st.lists(st.floats(0, 0.7), max_size=60))
def test_no_second_holds_more_than_the_rate_and_all_leave_in_order(rate, gaps):
    pacer, now, left = paced(rate), 0, []
    for number, gap in enumerate(gaps):
        pacer.put("t", bytes([1, 0, number]))
        left += [(now, packet[2]) for _, packet in pacer.due(now)]
        now += gap
    last_put = now
    while (delay := pacer.delay(now)) is not None:
        now += delay + 1e-9
        left += [(now, packet[2]) for _, packet in pacer.due(now)]
    assert [number for _, number in left] == list(range(len(gaps)))
    assert all(sum(start <= at <= start + 1.05 for at, _ in left) <= rate for start, _ in left)
    assert now <= last_put + 1.2 * (len(gaps) // int(rate) + 1)


@pytest.mark.parametrize("kind", [0, 1, 2, *range(16, 28)])
def test_only_a_packet_that_says_how_things_stand_is_replaced_and_it_keeps_its_place(kind):
    pacer = paced(10)
    old, elsewhere, new = ("t", bytes([1, kind, 1])), ("u", bytes([1, kind, 2])), ("t", bytes([1, kind, 3]))
    for item in (old, elsewhere, new):
        pacer.put(*item)
    assert pacer.due(0) == ([new, elsewhere] if kind in (2, 16, 17, 18, 19, 20, 21) else [old, elsewhere, new])


def test_a_rate_allows_for_what_left_before_it_was_known_and_can_be_lifted():
    pacer = Pacer()
    pacer.set_rate(2, now=5)
    for _ in range(6):
        pacer.put("t", b"")
    assert [len(pacer.due(now)) for now in (6, 6.2)] == [0, 2]
    pacer.set_rate(2, now=7.3)  # as every welcome repeats it
    assert len(pacer.due(7.4)) == 2
    pacer.set_rate(None, now=7.4)
    assert len(pacer.due(7.4)) == 2


async def test_a_paced_burst_arrives_whole_where_an_unpaced_one_is_cut(mosquitto):
    sent = [bytes([n]) for n in range(30)]

    async def burst(link):
        assert await link.inbox.get() is Status.UP
        for packet in sent:
            link.publish("t", packet)
        await link.flush()

    for rate, dropped in ((20, 0), (None, 10)):
        async with Hosted(mosquitto(), rate=20) as hosted:
            link = MqttLink(BrokerAccess(hosted.url))
            link.pace(rate)
            await race(link.run(), burst(link))
            await until(lambda: hosted.passed + hosted.dropped == len(sent))
            assert hosted.dropped == dropped


async def test_what_waits_is_dropped_with_the_connection(mosquitto):
    broker = mosquitto()
    link = MqttLink(BrokerAccess(broker.url))
    link.subscribe("t")
    link.pace(1)

    async def check():
        assert await link.inbox.get() is Status.UP
        for _ in range(1000):
            link.publish("t", b"old")
        flushed = asyncio.create_task(link.flush())
        assert await link.inbox.get() == b"old" and not flushed.done()
        broker.kill()
        await flushed
        broker.start()
        while await link.inbox.get() is not Status.UP:
            pass
        link.publish("t", b"new")
        assert await link.inbox.get() == b"new"

    await race(link.run(), check())


async def test_a_federation_keeps_to_ten_packets_a_second(tmp_path, mosquitto):
    async with Hosted(mosquitto(), rate=10) as hosted:
        await Counting(tmp_path, size=3000).run({"url": hosted.url, "max_rate": 10, "chunk_size": 1024})
    assert hosted.dropped == 0 and hosted.passed > 36  # the model once, and two updates, in twelve chunks each


async def test_the_probe_and_the_doctor_bear_late_subscriptions_and_no_order(mosquitto, capsys):
    async with Hosted(mosquitto(), rate=5, subscription_delay=0.4, large_delay=0.2) as hosted:
        access = BrokerAccess(hosted.url, max_rate=5)
        link = MqttLink(access, ("probe", 100_000))
        link.pace(5)
        await asyncio.gather(
            race(link.run(), link.inbox.get()), doctor._time_broker(Invite(access, bytes(64), b""), Route())
        )
    assert hosted.dropped == 0 and "ms there and back" in capsys.readouterr().out


async def test_the_invite_carries_the_protocol_name_that_a_listener_demands(tmp_path, mosquitto, caplog):
    ca = certificates(tmp_path / "tls")
    async with Hosted(mosquitto(), alpn="x-amzn-mqtt-ca", certificates=ca.parent) as hosted:
        await Counting(tmp_path).run({"url": hosted.url, "ca_file": ca, "alpn": "x-amzn-mqtt-ca"})
        without = MqttLink(BrokerAccess(hosted.url, ca=ca.read_text()))
        await race(without.run(), until(lambda: "Trying again" in caplog.text))
    assert "broker.alpn" in caplog.text
