"""An argument parser that tells users what is wrong with a flag, and what they may have meant."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from engine._errors import nearest

AddArgument = Callable[..., argparse.Action]


class FlagParser(argparse.ArgumentParser):
    """Parses flags that are followed by a command.

    On its own, argparse would take the value of an unknown flag for the command, and -hostfle for -h. So
    `parse` checks the flags first. argparse has no public list of them, so each must be added through
    `recording`.
    """

    def __init__(self, prog: str) -> None:
        super().__init__(prog, allow_abbrev=False, add_help=False)
        self._flags: dict[str, argparse.Action] = {}
        self.recording(self.add_argument)("-h", "--help", action="help", help="show this help and exit")

    def recording(self, add_argument: AddArgument) -> AddArgument:
        """Wrap the `add_argument` of this parser, or of one of its groups, so that its flags are known."""

        def add(*names: str, **options: Any) -> argparse.Action:
            action = add_argument(*names, **options)
            self._flags.update(dict.fromkeys(action.option_strings, action))
            return action

        return add

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        words, at = list(arguments), 0
        while at < len(words) and words[at].startswith("-") and words[at] != "--":
            flag, has_value, _ = words[at].partition("=")
            if flag not in self._flags:
                if not self._is_flag_with_value(flag):
                    self.error(f"there is no flag {flag}; {self._advice(flag)}")
            elif not has_value:
                count = self._flags[flag].nargs
                if flag.endswith("-args") and at + 1 < len(words):
                    # The value of --mpi-args looks like a flag, which argparse accepts only after "=".
                    words[at : at + 2] = [f"{flag}={words[at + 1]}"]
                else:
                    at += count if isinstance(count, int) else 1
            at += 1
        return self.parse_args(words)

    def _is_flag_with_value(self, word: str) -> bool:
        """Whether it is like -p22, and not a misspelling of a longer flag."""
        action = self._flags.get(word[:2])
        return action is not None and action.nargs is None and not nearest(word, self._flags, 0.8)

    def _advice(self, flag: str) -> str:
        by_name = {each.lstrip("-"): each for each in self._flags}
        name = flag.lstrip("-").replace("_", "-")
        longer = [each for each in by_name if each.startswith(name)]  # horovodrun accepts abbreviations
        meant = nearest(name, longer, 0) or nearest(name.lower(), by_name)
        return f"did you mean {by_name[meant]}?" if meant else f"see {self.prog} --help"


def flag_type(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Turn a setting's parser into a `type` for argparse."""

    def check(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as expected:
            raise argparse.ArgumentTypeError(f"must be {expected}, not {text!r}") from None

    return check
