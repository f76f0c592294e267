"""Telling users what is wrong with a flag, and what they may have meant to type."""

import argparse
import difflib
from collections.abc import Callable, Iterable, Sequence
from typing import Any


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(word, list(known), 1, cutoff)), None)


def check_flags_first(parser: argparse.ArgumentParser) -> None:
    """Left alone, argparse takes the value of an unknown flag for the command, and -hostfle for -h."""
    parse = parser.parse_known_args

    def check_and_parse(args: Sequence[str], namespace: Any = None) -> Any:
        return parse(_checked(parser, list(args)), namespace)

    parser.parse_known_args = check_and_parse  # type: ignore[method-assign, assignment]


def _checked(parser: argparse.ArgumentParser, words: list[str]) -> list[str]:
    actions = parser._option_string_actions
    at = 0
    while at < len(words) and words[at].startswith("-") and words[at] != "--":
        flag, has_value, _ = words[at].partition("=")
        if flag not in actions:
            takes_the_rest = flag[:2] in actions and actions[flag[:2]].nargs is None  # as -p22
            if not takes_the_rest or nearest(flag, actions, 0.8):
                parser.error(f"there is no flag {flag}{_advice(flag, actions)}")
        elif not has_value:
            count = actions[flag].nargs
            if flag.endswith("-args") and at + 1 < len(words):  # its value looks like a flag
                words[at : at + 2] = [f"{flag}={words[at + 1]}"]
            else:
                at += count if isinstance(count, int) else 1
        at += 1
    return words


def _advice(flag: str, known: Iterable[str]) -> str:
    by_name = {each.lstrip("-"): each for each in known}
    name = flag.lstrip("-").replace("_", "-")
    longer = [each for each in by_name if each.startswith(name)]  # horovodrun takes a flag's beginning
    meant = nearest(name, longer, 0) or nearest(name.lower(), by_name)
    return f"; did you mean {by_name[meant]}?" if meant else "; see engine run --help"


def checked(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """A flag's type, from a setting's parser."""

    def check(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as expected:
            raise argparse.ArgumentTypeError(f"must be {expected}, not {text!r}") from None

    return check
