"""The `ranvier` command."""

from ranvier.cli import stopping


def main() -> None:
    stopping.exit_on_signals()
    from ranvier.cli.running import run  # only now, so that Ctrl-C is quiet while libraries load

    run()
