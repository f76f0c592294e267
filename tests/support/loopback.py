"""Keeping programs that listen on every interface away from any network."""

from pathlib import Path

ONLY_LOOPBACK = [Path(__file__).with_name("only-loopback")]  # the start of a command
