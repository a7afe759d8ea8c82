"""A client's text: mlx-lm's JSON Lines formats, checked line by line and turned into tokens."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from mlx_lm.tuner.datasets import ChatDataset, CompletionsDataset, TextDataset

from fedmlx.data.readers.text_files import content
from fedmlx.errors import FedmlxError, listing
from fedmlx.lm.options import Options
from fedmlx.text import printable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Example:
    tokens: np.ndarray
    start: int  # the first token to predict; those before it are only read


class Examples(list[Example]):
    """What there is to train on, with the examples of valid.jsonl."""

    valid: Sequence[Example] = ()


def load(path: Path, tokenizer: Any, options: Options) -> Examples:
    train, valid = (path / "train.jsonl", path / "valid.jsonl") if path.is_dir() else (path, None)
    if not train.is_file():
        raise FedmlxError(f"there is no {train}; name a .jsonl file, or a folder with train.jsonl in it")
    examples = Examples(_read(train, tokenizer, options))
    if not examples:
        raise FedmlxError(f"{train} has nothing to learn from; add examples, or raise options.max_seq_length")
    if valid and valid.is_file():
        examples.valid = _read(valid, tokenizer, options)
    return examples


def count_tokens(examples: Sequence[Example]) -> int:
    """The tokens that count towards the loss."""
    return sum(len(example.tokens) - example.start for example in examples)


def holdout(
    examples: Sequence[Example], fraction: float, rng: np.random.Generator
) -> tuple[Sequence[Example], Sequence[Example] | None]:
    """valid.jsonl, or else a share that is rounded down: a client with three examples needs all three."""
    if isinstance(examples, Examples) and examples.valid:
        return examples, examples.valid
    held_out = set(rng.permutation(len(examples))[: int(fraction * len(examples))].tolist())
    kept = [example for index, example in enumerate(examples) if index not in held_out]
    return kept, [examples[index] for index in sorted(held_out)] or None


def _read(path: Path, tokenizer: Any, options: Options) -> list[Example]:
    examples, cut, skipped, limit = [], [], [], options.max_seq_length
    for line, record in _records(path):
        try:
            tokens, prompt = _tokenized(record, tokenizer, options)
        except FedmlxError as error:
            raise FedmlxError(f"{path}, line {line}: {error}") from None
        example = Example(np.array(tokens[:limit], np.int32), max(prompt, 1))
        if example.start >= len(example.tokens):  # its loss would be 0/0
            skipped.append(str(line))
            continue
        examples.append(example)
        if len(tokens) > limit:
            cut.append(str(line))
    if cut:
        log.warning("%s: cut to options.max_seq_length = %d tokens: line %s", path, limit, listing(cut))
    if skipped:
        log.warning("%s: skipped, with nothing to predict within %d tokens: line %s", path, limit, listing(skipped))
    return examples


def _records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, text in enumerate(content(path).split("\n"), 1):  # splitlines() would also cut strings at U+2028
        if text.strip():
            try:
                yield line, msgspec.json.decode(text, type=dict[str, Any])
            except (msgspec.DecodeError, RecursionError) as error:
                raise FedmlxError(f"{path}, line {line}: {error}; write one whole JSON object a line") from None


def _tokenized(record: dict[str, Any], tokenizer: Any, options: Options) -> tuple[list[int], int]:
    """An example's tokens as mlx-lm makes them, and how many of them are a masked prompt."""
    prompt, completion = options.prompt_feature, options.completion_feature
    chat, text = options.chat_feature, options.text_feature
    dataset: Any
    if prompt in record and completion in record:
        _require_text(record, prompt, completion)
        dataset = CompletionsDataset([], tokenizer, prompt, completion, options.mask_prompt)
    elif chat in record:
        _require_messages(record[chat], chat)
        if options.mask_prompt and record[chat][-1]["role"] in ("system", "user"):
            raise FedmlxError("only the last message is learnt, and it is not the assistant's; end the chat on a reply")
        dataset = ChatDataset([], tokenizer, chat, options.mask_prompt)
    elif text in record:
        _require_text(record, text)
        dataset = TextDataset([], tokenizer, text)
        return dataset.process(record) if record[text].strip() else ([], 0)
    else:
        found = printable(listing(map(repr, record))) or "no keys"
        raise FedmlxError(f'it has {found}; it needs "{chat}", or "{prompt}" and "{completion}", or "{text}"')
    if not tokenizer.has_chat_template:
        raise FedmlxError(f'the model has no chat template; choose an instruct model, or write {{"{text}": ...}} lines')
    try:
        tokens, masked = dataset.process(record)
    except Exception as error:  # a template may raise anything, for roles out of order or a part that it does not know
        raise FedmlxError(f"the model's chat template refuses it: {printable(str(error), 200)}") from None
    return tokens, masked


def _require_text(record: dict[str, Any], *keys: str) -> None:
    for key in keys:
        if not isinstance(record[key], str):
            raise FedmlxError(f'"{key}" is {_shown(record[key])}; it must be text in quotes')


def _require_messages(messages: Any, key: str) -> None:
    """Templates tend to print what they do not understand, which would then be learnt."""
    if not isinstance(messages, list) or not messages:
        raise FedmlxError(f'"{key}" is {_shown(messages)}; it must be a list of messages')
    for number, message in enumerate(messages, 1):
        named = isinstance(message, dict) and isinstance(message.get("role"), str)
        if not named or not (isinstance(message.get("content"), str | list) or message.get("tool_calls")):
            raise FedmlxError(f'message {number} is {_shown(message)}; it needs a "role" and a "content"')


def _shown(value: object) -> str:
    return printable(msgspec.json.encode(value).decode(), 60)
