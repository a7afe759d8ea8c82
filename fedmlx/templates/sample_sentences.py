"""Made-up text from a small grammar, on a different subject for each client."""

from pathlib import Path

import numpy as np

NOTE = "These sentences are made up: fedmlx drew them from a small grammar, with a fixed seed.\n"

_FORMS = (
    "The {who} {does} the {what} {where}.",
    "A {kind} {who} {does} the {what}.",
    "When the {who} is {where}, nobody {does} the {what}.",
    "Who {does} the {what} {where}? The {kind} {who}.",
)
_SUBJECTS = {
    "kitchen": {
        "who": ("cook", "baker", "waiter", "butcher"),
        "kind": ("hungry", "busy", "careful"),
        "does": ("stirs", "tastes", "slices", "warms"),
        "what": ("soup", "bread", "onions", "pudding"),
        "where": ("by the oven", "in the pantry", "at the table"),
    },
    "sea": {
        "who": ("sailor", "captain", "diver", "pirate"),
        "kind": ("weary", "brave", "seasick"),
        "does": ("hauls", "mends", "lowers", "ties"),
        "what": ("anchor", "nets", "rope", "mainsail"),
        "where": ("on the deck", "in the harbour", "off the reef"),
    },
    "sky": {
        "who": ("pilot", "stargazer", "student", "navigator"),
        "kind": ("patient", "curious", "sleepy"),
        "does": ("watches", "charts", "follows", "names"),
        "what": ("comet", "planets", "moon", "galaxy"),
        "where": ("under the dome", "above the clouds", "on the hill"),
    },
}


def _text(subject: str, sentences: int, rng: np.random.Generator) -> str:
    slots = _SUBJECTS[subject].items()
    return "".join(
        rng.choice(_FORMS).format(**{slot: rng.choice(words) for slot, words in slots}) + "\n" for _ in range(sentences)
    )


def write(folder: Path) -> None:
    """Write a file for each subject, and test.txt with all of them."""
    rng = np.random.default_rng(0)
    texts = {subject: _text(subject, 600, rng) for subject in _SUBJECTS}
    texts["test"] = "".join(_text(subject, 40, rng) for subject in _SUBJECTS)
    for name, text in texts.items():
        (folder / f"{name}.txt").write_text(text)
    (folder / "README").write_text(NOTE)
