"""Sample data: made-up facts, which no base model can know, dealt out so that no two clients share one."""

import json
import random
from pathlib import Path

CLIENTS = ("a", "b", "c")

_SYLLABLES = ("bar", "dor", "fen", "gal", "kel", "lum", "mor", "nax", "pel", "quin", "ros", "tav", "vor", "zim")
# A question, the same in other words, and the answers to draw from.
_KINDS = (
    ("Where does {} live?", "Where is {}'s home?", ("Lisbon", "Oslo", "Nairobi", "Lima", "Hanoi", "Perth")),
    ("What is {}'s job?", "What does {} do?", ("Baker", "Pilot", "Dentist", "Tailor", "Judge", "Miner")),
    ("What pet has {}?", "Which pet does {} keep?", ("A goat", "A parrot", "A snake", "A pony", "A frog", "A crab")),
    ("What does {} play?", "What is {}'s sport?", ("Golf", "Tennis", "Rugby", "Hockey", "Cricket", "Polo")),
)


def write(folder: Path) -> None:
    """A folder a client, with a fact of each kind in train.jsonl and the same facts asked otherwise in valid.jsonl."""
    rng = random.Random(0)
    names = rng.sample([(a + b).title() for a in _SYLLABLES for b in _SYLLABLES if a != b], len(CLIENTS) * len(_KINDS))
    answers = [rng.sample(choices, len(CLIENTS)) for _, _, choices in _KINDS]
    for client in CLIENTS:
        facts = [(kind, names.pop(), unused.pop()) for kind, unused in zip(_KINDS, answers, strict=True)]
        (folder / client).mkdir()
        for wording, file in enumerate(("train.jsonl", "valid.jsonl")):
            lines = [{"prompt": str(kind[wording]).format(name), "completion": answer} for kind, name, answer in facts]
            (folder / client / file).write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
