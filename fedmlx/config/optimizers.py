"""The optimizers that can be named, with their options and fedmlx's defaults. Checking them needs no MLX."""

from typing import Any

from fedmlx.config.tables import Count, Fraction, NonNegative, Positive

_BETAS = tuple[Fraction, Fraction]
_ADAM = {"betas": _BETAS, "eps": Positive, "bias_correction": bool}

OPTIONS: dict[str, dict[str, Any]] = {
    "sgd": {"momentum": Fraction, "weight_decay": NonNegative, "dampening": Fraction, "nesterov": bool},
    "rmsprop": {"alpha": Fraction, "eps": Positive},
    "adagrad": {"eps": Positive},
    "adadelta": {"rho": Fraction, "eps": Positive},
    "adam": _ADAM,
    "adamw": _ADAM | {"weight_decay": NonNegative},
    "adamax": {"betas": _BETAS, "eps": Positive},
    "lion": {"betas": _BETAS, "weight_decay": NonNegative},
    "adafactor": {
        "eps": tuple[Positive, Positive],
        "clip_threshold": Positive,
        "decay_rate": float,
        "beta_1": Fraction,
        "weight_decay": NonNegative,
        "scale_parameter": bool,
        "relative_step": bool,
        "warmup_init": bool,
    },
    "muon": {"momentum": Fraction, "weight_decay": NonNegative, "nesterov": bool, "ns_steps": Count},
    "yogi": {"betas": _BETAS, "eps": Positive},
}

# MLX leaves Adam's bias uncorrected, and its Adafactor ignores the learning rate, unless told otherwise.
_EVERYWHERE: dict[str, dict[str, Any]] = {
    "adam": {"bias_correction": True},
    "adamw": {"bias_correction": True},
    "adafactor": {"relative_step": False},
}
_CLIENT_RATES = {"sgd": 0.05, "adadelta": 1.0, "adagrad": 0.01, "adafactor": 0.01, "muon": 0.02, "lion": 1e-4}
_SERVER_RATES = {"sgd": 1.0, "adadelta": 1.0, "lion": 1e-3}


def client_defaults(name: str) -> dict[str, Any]:
    return {"learning_rate": _CLIENT_RATES.get(name, 1e-3)} | _EVERYWHERE.get(name, {})


def server_defaults(name: str, buffered: bool) -> dict[str, Any]:
    """Staleness already acts as momentum, so buffered mode takes smaller steps and adds no momentum of its own."""
    defaults = {"learning_rate": _SERVER_RATES.get(name, 0.003 if buffered else 0.01)} | _EVERYWHERE.get(name, {})
    if "betas" in OPTIONS[name]:
        defaults["betas"] = (0.0 if buffered else 0.9, 0.99)
    if name in ("adam", "adamw", "adamax", "yogi", "rmsprop", "adagrad"):
        defaults["eps"] = 1e-3
    if name == "muon" and buffered:
        defaults["momentum"] = 0.0
    return defaults
