"""The `fatattn` command."""

import argparse
import sys
from collections.abc import Sequence

import fatattn

from . import _bench, _check, _config, _explain, _info, _inspect, _new, _tune


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fatattn", description=fatattn.__doc__)
    parser.add_argument("--version", action="version", version=fatattn.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in (
        ("info", _info),
        ("check", _check),
        ("explain", _explain),
        ("bench", _bench),
        ("tune", _tune),
        ("inspect", _inspect),
        ("config", _config),
        ("new", _new),
    ):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--json", action="store_true", help="print JSON, for programs")
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except (ValueError, TypeError, RuntimeError, OSError) as error:
        print(f"fatattn {options.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
