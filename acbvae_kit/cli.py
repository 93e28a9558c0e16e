"""Argument parsing. Each flag becomes a keyword of the function that the script offers to Python."""

import argparse
import gc
import io
import os
import shlex
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from acbvae_kit import signals
from acbvae_kit.errors import UserError
from acbvae_kit.settings import SETTING_FIELDS, format_flag, get_extra_settings

SCRIPTS = ("train", "traverse", "govern", "compare")


class Parser(argparse.ArgumentParser):
    """Returns only the flags that the user typed, so that each default is defined once, in Python."""

    def __init__(self, description: str | None) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(description=description, formatter_class=formatter, argument_default=argparse.SUPPRESS)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")  # one line, without the usage text


class TrainParser(Parser):
    """One flag for each setting, including the `extra_settings` of the class that --model names."""

    def __init__(self, description: str | None, get_model_class: Callable[[str], type]) -> None:
        super().__init__(description)
        self.get_model_class = get_model_class
        for name, spec in SETTING_FIELDS.items():
            self.add_setting(name, spec.default, spec.metadata["help"], "|".join(spec.metadata.get("choices", ())))
        self.add_argument("--paper", action="store_true", help="use the paper's values, without our additions")
        self.add_argument("--out", default="ckpt.pt", metavar="PATH.pt", help="default: ckpt.pt")
        self.add_argument("--device", help="cpu, cuda, ...; the default, auto, selects a GPU for images only")
        self.add_argument("--cores", type=parse_count, metavar="N", help="default: all, up to 4")
        existing = self.add_mutually_exclusive_group()
        existing.add_argument("--resume", action="store_true", help="continue the run at --out, up to --steps")
        existing.add_argument("--overwrite", action="store_true", help="replace the run at --out")

    def add_setting(self, name: str, default: Any, meaning: str, metavar: str = "") -> None:
        options: dict[type, dict[str, Any]] = {
            bool: {"action": argparse.BooleanOptionalAction},
            int: {"type": parse_count if name in SETTING_FIELDS else int, "metavar": "N"},
            float: {"type": float, "metavar": "X"},
            str: {"metavar": metavar or None},
        }
        self.add_argument(format_flag(name), help=meaning.replace("%", "%%"), **options[type(default)])

    def parse_args(self, *_: Any) -> Any:  # type: ignore[override]
        model_parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        model_parser.add_argument("--model", nargs="?")
        if model := model_parser.parse_known_args()[0].model:
            for name, default in get_extra_settings(self.get_model_class(model)).items():
                self.add_setting(name, default, f"a setting of {model}; default: {default}")
        return super().parse_args()


def create_checkpoint_parser(description: str | None) -> Parser:
    """Return a parser with the flags that traverse.py and govern.py share."""
    parser = Parser(description)
    parser.add_argument("checkpoint", type=Path, metavar="CKPT", help="a file written by train.py")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the output directory")
    parser.add_argument("--seed", type=parse_count, metavar="N", help="seed of the evaluation episodes")
    parser.add_argument("--env", metavar="module:ID", help="repeat the id of your own environment to allow its import")
    parser.add_argument("--model", metavar="module:Class", help="the same for your own subclass of Agent")
    return parser


def parse_count(text: str) -> int:
    """Parse 1000000, 1_000_000 or 1e6."""
    if not (float(text).is_integer() and 0 <= float(text) <= 1e18):
        raise argparse.ArgumentTypeError(f"{text} is not an integer between 0 and 1e18")
    return int(text) if text.isdecimal() else int(float(text))


def run_script(function: Callable[..., object], parser: Parser) -> None:
    """Call `function` with the parsed flags. Invalid input ends in a message and exit status 1."""
    gc.freeze()  # otherwise every garbage collection, including the one at exit, scans all of torch's objects
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # not every console can print β
    try:
        with signals.ignore_output_errors(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"Warning: {message}", file=sys.stderr)
            function(**vars(parser.parse_args()))
    except UserError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt as interrupt:
        sys.exit(getattr(interrupt, "exit_status", "Interrupted."))


def format_command(script: str, *arguments: object) -> str:
    """Return the command that runs one of our scripts, in the same style as the running one was started."""
    program = Path(sys.argv[0])
    directory = program.parent if program.stem in SCRIPTS else Path()
    launcher = ["uv", "run"] if "UV_RUN_RECURSION_DEPTH" in os.environ else []  # the shell lacks uv's environment
    start = [f"acbvae-{script}"] if program.name.startswith("acbvae-") else ["python", directory / f"{script}.py"]
    words = [str(word) for word in (*launcher, *start, *arguments)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def format_retry_hint(flag: str, value: str) -> str:
    """Say how to repeat the current call with one more flag or, from Python, one more keyword."""
    script = Path(sys.argv[0]).stem.removeprefix("acbvae-")
    if script not in SCRIPTS:
        return f"pass {flag}={value!r}."
    return "run:\n" + format_command(script, *sys.argv[1:], f"--{flag}", value)
