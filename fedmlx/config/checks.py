"""Settings that are each in range, but make no sense together."""

import re

import msgspec

from fedmlx.config import addresses
from fedmlx.config.tables import RULES, Access, Broker, Config, Privacy, Stepping
from fedmlx.errors import FedmlxError, suggest

_PHASE_KEYS = {"constant": (), "step": ("factor", "every"), "exponential": ("factor",)}


def _require(holds: object, complaint: str) -> None:
    if not holds:
        raise FedmlxError(complaint)


def check(config: Config) -> None:
    rounds, evaluation, rule = config.rounds, config.evaluation, config.aggregation.rule
    _require(
        rounds.max_clients >= rounds.min_clients,
        f"rounds.max_clients is {rounds.max_clients}; it must be at least rounds.min_clients, {rounds.min_clients}",
    )
    _require(
        (rounds.start_with or rounds.min_clients) >= rounds.min_clients,
        f"rounds.start_with is {rounds.start_with}; it must be at least rounds.min_clients, {rounds.min_clients}",
    )
    _require(
        callable(rule) or (isinstance(rule, str) and (rule in RULES or ":" in rule)),
        f"aggregation.rule is {rule!r}; {suggest(str(rule), [*RULES, 'MODULE:NAME'])}",
    )
    _require(
        evaluation.best is None or re.fullmatch(r"(min|max):.+", evaluation.best),
        f'evaluation.best is {evaluation.best!r}; it must be like "min:loss" or "max:accuracy"',
    )
    _require(
        evaluation.patience is None or evaluation.best or evaluation.data is not None or evaluation.validation,
        "evaluation.patience needs a metric to watch; set evaluation.data, evaluation.validation or evaluation.best",
    )
    _require(
        evaluation.validation or ":val_" not in (evaluation.best or ""),
        f"evaluation.best is {evaluation.best!r}, which clients measure only with an evaluation.validation above 0",
    )
    _require(
        config.model.init == "own" or config.model.weights is None,
        "model.init and model.weights both choose the starting weights; keep one",
    )
    for key, value in config.options.items():
        try:
            msgspec.json.encode({key: value})  # as they are stored
            msgspec.msgpack.decode(msgspec.msgpack.encode({key: value}))  # and sent
        except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
            raise FedmlxError(
                f"[options] travels to every client, so it must hold plain values: {error}. Change {key!r}"
            ) from None
    _require(
        config.on_round is None or callable(config.on_round) or ":" in str(config.on_round),
        f'on_round is {config.on_round!r}; it must name a function, like "task:log_round"',
    )
    _require(
        re.fullmatch(r"labels|(signs|scale|noise|count):\d+(\.\d+)?(e\d{1,2})?", config.simulation.attack),
        f'simulation.attack is {config.simulation.attack!r}; it must be "labels", or one of "signs", "scale", "noise" '
        'and "count" with a factor, like "signs:10"',
    )
    if config.aggregation.robust:
        buffered = config.aggregation.mode == "buffered"
        key, count = (
            ("aggregation.buffer", config.aggregation.buffer)
            if buffered
            else ("rounds.min_clients", rounds.min_clients)
        )
        _require(
            count >= RULES[rule],
            f"aggregation.rule {rule} needs at least {RULES[rule]} updates a round to bear a hostile one, "
            f"but {key} is {count}; raise it",
        )
    if config.privacy:
        _check_privacy(config, config.privacy)
    _check_broker(config.broker)
    _check_stepping(config.server, "server", rounds.total)
    _check_stepping(config.client, "client", rounds.total)


def _check_privacy(config: Config, privacy: Privacy) -> None:
    aggregation, evaluation, rounds = config.aggregation, config.evaluation, config.rounds
    central, sampled = privacy.noise == "coordinator", privacy.sample_rate is not None
    _require(
        privacy.noise_multiplier or privacy.epsilon,
        "[privacy] needs a noise_multiplier, or an epsilon to derive it from",
    )
    _require(
        privacy.noise_multiplier or privacy.participations or rounds.total,
        "privacy.epsilon is spread over a number of rounds; set rounds.total, or privacy.participations",
    )
    _require(
        not privacy.participations or not (privacy.noise_multiplier or sampled),
        "privacy.participations only serves to derive the noise multiplier, and not with a sample_rate; leave it out",
    )
    _require(
        not sampled or (privacy.noise_multiplier or 1) >= 0.3,
        "privacy.noise_multiplier must be at least 0.3 with a sample_rate; below that, accounting is too slow",
    )
    voids = {
        "evaluation.validation releases what clients measure on their own data": evaluation.validation,
        "evaluation.best watches a metric that clients withhold": config.best[0].startswith("train_"),
        "aggregation.max_examples weighs clients by their counts, which they withhold": aggregation.max_examples,
        "aggregation.rule lets one client move the result further than the noise covers": central
        and aggregation.rule not in ("weighted", "uniform"),
        "aggregation.mode is buffered, in which one client can be in a sum twice": aggregation.mode == "buffered",
        "aggregation.clip_norm is set, where privacy.clip_norm decides": central and aggregation.clip_norm,
        "rounds.spare_clients makes a round depend on who trains fastest, and so on their data": central
        and rounds.spare_clients,
        "privacy.sample_rate counts on a secret draw, but the coordinator draws": sampled and not central,
        "privacy.sample_rate needs rounds.min_clients = 1, since waiting for more would give the draw away": sampled
        and rounds.min_clients > 1,
        "client.keep_optimizer remembers who was drawn, which privacy.sample_rate counts on hiding": sampled
        and config.client.keep_optimizer,
    }
    for reason, holds in voids.items():
        _require(not holds, f"this would void [privacy]: {reason}. Change one of the two")


def _check_broker(broker: Broker) -> None:
    if broker.listen is not None:
        addresses.listening(broker.listen)
    _check_access(broker, "broker")
    _require(broker.cert_file or not broker.key_file, "broker.key_file needs a broker.cert_file")
    if broker.proxy is not None:
        addresses.proxy(broker.proxy, "broker.proxy")
    if broker.next:
        _require(broker.next.url, "broker.next.url is missing; it must be the address that the federation moves to")
        _check_access(broker.next, "broker.next")
        _require(
            _tls(broker.next) or not _tls(broker),
            "broker.next.url has no TLS, and members do not follow from TLS to plain text; use mqtts:// or wss://, "
            "or move with new invites",
        )


def _check_access(access: Access, table: str) -> None:
    _require(access.url != [], f"{table}.url is an empty list; give at least one address")
    for index, url in enumerate(access.urls):
        addresses.dialled(url, f"{table}.url" + (f"[{index}]" if isinstance(access.url, list) else ""))
    for key in ("ca_file", "alpn", "cert_file"):
        _require(
            _tls(access) or not getattr(access, key, None),
            f"{table}.{key} is set, but {table}.url is not mqtts:// or wss://",
        )
    _require(
        access.alpn is None or re.fullmatch("[!-~]{1,255}", access.alpn),
        f'{table}.alpn is {access.alpn!r}; it must be the name of one protocol, like "x-amzn-mqtt-ca"',
    )
    _require(access.username or not access.password_file, f"{table}.password_file needs a {table}.username")


def _tls(access: Access) -> bool:
    return any(addresses.dialled(url).tls for url in access.urls)


def _check_stepping(table: Stepping, side: str, total: int | None) -> None:
    options = table.options
    _require(
        re.fullmatch(r"none|fp16|int8|int4|topk:0?\.\d*[1-9]\d*", table.compression),
        f'{side}.compression is {table.compression!r}; it must be "none", "fp16", "int8", "int4", '
        'or like "topk:0.05" with a share above 0 and below 1',
    )
    _require(
        table.optimizer != "sgd"
        or not options.get("nesterov")
        or (options.get("momentum") and not options.get("dampening")),
        f"{side}.nesterov needs a {side}.momentum above 0, and no dampening",
    )
    _require(options.get("decay_rate", -1) < 0, f"{side}.decay_rate is {options.get('decay_rate')}; it must be below 0")
    start = 0
    for index, phase in enumerate(table.schedule):
        key = f"{side}.schedule" + (f"[{index}]" if len(table.schedule) > 1 else "")
        used = _PHASE_KEYS.get(phase.kind, ("end",))
        for option in ("end", "factor", "every"):
            given = getattr(phase, option) is not None
            _require(option in used or not given, f"{key}.{option} has no meaning in a {phase.kind} schedule")
            _require(
                given or option not in used or option == "end", f"{key}.{option} is missing; {phase.kind} needs it"
            )
        last = index == len(table.schedule) - 1
        _require(phase.rounds or last, f"{key}.rounds is missing; only a schedule's last phase may leave it out")
        _require(phase.rounds or total or "end" not in used, f"{key} has no length; set its rounds, or rounds.total")
        _require(
            phase.rounds is None or phase.warmup <= phase.rounds,
            f"{key}.warmup is {phase.warmup} rounds, longer than its phase of {phase.rounds}",
        )
        _require(
            total is None or not phase.warmup or start + phase.warmup <= total,
            f"{key}.warmup ends at round {start + phase.warmup}, after the run does: rounds.total is {total}",
        )
        start += phase.rounds or 0
