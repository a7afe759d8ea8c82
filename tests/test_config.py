import inspect
import re

import mlx.optimizers as optim
import pytest

from fedmlx import FedmlxError
from fedmlx.config import load, optimizers, parse
from fedmlx.learning.optimizers import CLASSES


def written(folder, text, *overrides):
    (folder / "fedmlx.toml").write_bytes(text.encode() if isinstance(text, str) else text)
    return load(folder, overrides)


def test_only_the_task_is_required(tmp_path):
    config = written(tmp_path, 'task = "task:task"')
    assert (config.rounds.total, config.rounds.min_clients, config.rounds.max_clients) == (None, 2, 100)
    assert (config.server.optimizer, config.server.learning_rate) == ("adam", 0.01)
    assert config.server.options == {"betas": [0.9, 0.99], "eps": 1e-3, "bias_correction": True}
    assert (config.client.optimizer, config.client.learning_rate, config.client.batch_size) == ("sgd", 0.05, 32)
    assert config.broker.listen == "127.0.0.1:1883"


def test_a_url_alone_runs_no_embedded_broker():
    assert parse({"broker": {"url": "mqtt://127.0.0.1:1"}}).broker.listen is None


def test_server_defaults_go_by_optimizer_and_mode():
    assert parse({"server": {"optimizer": "sgd"}}).server.learning_rate == 1
    buffered = parse({"aggregation": {"mode": "buffered"}}).server
    assert (buffered.learning_rate, buffered.options["betas"]) == (0.003, [0, 0.99])


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ({"server": {"betas": [3.5, 0.9]}}, "server.betas[0] is 3.5; it must be a number, at least 0 and below 1"),
        ({"server": {"betas": [0.9]}}, "server.betas is [0.9]; it must be a list of 2 numbers"),
        ({"server": {"optimizer": "Adam"}}, "did you mean adam? Valid: adadelta, adafactor"),
        ({"server": {"momentum": 0.9}}, "server.momentum is not a setting with optimizer adam"),
        ({"client": {"learning_rate": -1}}, "client.learning_rate is -1"),
        ({"client": {"learning_rate": float("nan")}}, "client.learning_rate is nan"),
        ({"client": {"nesterov": True}}, "client.nesterov needs a client.momentum"),
        ({"client": {"epochs": True}}, "client.epochs is true; it must be a whole number"),
        ({"rounds": {"totl": 3}}, "rounds.totl is not a setting; did you mean total?"),
        ({"rounds": {"min_clients": 5, "max_clients": 3}}, "rounds.max_clients is 3"),
        ({"round": {"total": 3}}, "round is not a setting; did you mean rounds?"),
        ({"rounds": 3}, "rounds is 3; it must be a table"),
        ({"aggregation": {"mode": "async"}}, 'it must be "buffered" or "sync"'),
        ({"aggregation": {"rule": "wieghted"}}, "did you mean weighted?"),
        ({"broker": {"url": "http://x"}}, "broker.url is 'http://x'"),
        ({"broker": {"url": "mqtt://me:secret@x"}}, "broker.url holds a login"),
        ({"broker": {"url": []}}, "broker.url is an empty list"),
        ({"broker": {"url": ["mqtt://a", "b"]}}, "broker.url[1] is 'b'"),
        ({"broker": {"url": ["mqtt://a", 3]}}, "it must be text in quotes or a list"),
        ({"broker": {"url": "mqtt://a,mqtt://b"}}, 'Write several as ["mqtt://A", "mqtt://B"]'),
        ({"broker": {"url": "mqtt://a", "alpn": "mqtt"}}, "broker.alpn is set, but broker.url is not mqtts://"),
        ({"broker": {"url": "mqtts://a", "alpn": "é"}}, "broker.alpn is 'é'"),
        ({"broker": {"cert_file": "c.pem"}}, "broker.cert_file is set, but broker.url is not mqtts://"),
        ({"broker": {"url": "mqtts://a", "key_file": "k"}}, "broker.key_file needs a broker.cert_file"),
        ({"broker": {"proxy": "proxy:3128"}}, "broker.proxy must be like http://HOST:PORT"),
        ({"broker": {"next": "mqtt://b"}}, "broker.next is 'mqtt://b'; it must be a table"),
        ({"broker": {"next": {}}}, "broker.next.url is missing"),
        ({"broker": {"next": {"url": "mqtt://u:p@b"}}}, "give it as broker.next.username"),
        ({"broker": {"next": {"url": "mqtts://b", "key_file": "k"}}}, "broker.next.key_file is not a setting"),
        ({"broker": {"url": "mqtts://a", "next": {"url": "mqtt://b"}}}, "broker.next.url has no TLS"),
        ({"broker": {"listen": "host:port"}}, "broker.listen is 'host:port'"),
        ({"evaluation": {"best": "accuracy"}}, '"max:accuracy"'),
        ({"evaluation": {"patience": 3}}, "needs a metric to watch"),
        ({"rounds": {"total": 5}, "client": {"schedule": {"kind": "cosine", "warmup": 9}}}, "client.schedule.warmup"),
        ({"server": {"schedule": "cosine"}}, "server.schedule has no length"),
        ({"server": {"schedule": {"kind": "step", "factor": 0.5}}}, "server.schedule.every is missing"),
        (
            {"server": {"schedule": [{"kind": "constant"}, {"kind": "constant"}]}},
            "server.schedule[0].rounds is missing",
        ),
    ],
)
def test_nonsense_is_refused_by_name(raw, message):
    with pytest.raises(FedmlxError, match=re.escape(message)):
        parse(raw)


def test_overrides_take_toml_values_or_bare_words(tmp_path):
    overrides = ["seed=3", "server.betas=[0.5, 0.6]", "broker.url=mqtt://127.0.0.1:9", "options.name=a b"]
    config = written(tmp_path, 'task = "task:task"', *overrides)
    assert (config.seed, config.server.options["betas"]) == (3, [0.5, 0.6])
    assert (config.broker.url, config.options) == ("mqtt://127.0.0.1:9", {"name": "a b"})


def test_setting_another_optimizer_drops_only_the_files_options(tmp_path):
    text = 'task = "t:t"\n[server]\nlearning_rate = 0.3\neps = 1e-4\nclip_norm = 2'
    server = written(tmp_path, text, "server.momentum=0.9", "server.optimizer=sgd").server
    assert (server.learning_rate, server.options, server.clip_norm) == (1, {"momentum": 0.9}, 2)
    assert written(tmp_path, text, "server.optimizer=adam").server.learning_rate == 0.3


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    text = 'task = "t:t"\n[rounds]\ntotal = 7\n'
    assert written(tmp_path, b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()) == written(tmp_path, text)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("task = “t:t”", "line 1.* LEFT DOUBLE QUOTATION MARK"),
        ('seed = 1\r\ntask =\u00a0"t:t"', "line 2.* NO-BREAK SPACE"),
        ('task = "t:t"'.encode("utf-16"), "save it as UTF-8"),
        ("", "names no task"),
    ],
)
def test_an_unreadable_file_says_why(tmp_path, content, message):
    with pytest.raises(FedmlxError, match=message):
        written(tmp_path, content)


def test_paths_are_taken_from_the_federations_folder(tmp_path):
    config = written(tmp_path, 'task = "t:t"\n[simulation]\nshards = ["data/a.npz"]')
    assert config.simulation.shards == [str(tmp_path / "data/a.npz")]
    keys = ["url=mqtts://a", "cert_file=c.pem", "next.url=mqtts://b", "next.ca_file=ca.pem"]
    broker = written(tmp_path, 'task = "t:t"', *(f"broker.{key}" for key in keys)).broker
    assert (broker.cert_file, broker.next.ca_file) == (str(tmp_path / "c.pem"), str(tmp_path / "ca.pem"))


def test_every_mlx_optimizer_can_be_named_with_all_its_options():
    classes = {
        value for value in vars(optim).values() if isinstance(value, type) and issubclass(value, optim.Optimizer)
    }
    names = {kind.__name__.lower() for kind in classes - {optim.Optimizer, optim.MultiOptimizer}}
    assert set(optimizers.OPTIONS) == names | {"yogi"}
    for name, options in optimizers.OPTIONS.items():
        assert set(inspect.signature(CLASSES[name]).parameters) == {"learning_rate", *options}
