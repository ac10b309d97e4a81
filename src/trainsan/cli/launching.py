"""What the commands that start a script have in common."""

from __future__ import annotations

import click

out_option = click.option(
    "--out",
    default="",
    metavar="DIR",
    help="The output folder [default: a new one in trainsan-out].",
)
exclude_option = click.option("--exclude", metavar="FILE", help="Keep the listed samples out.")
no_data_option = click.option(
    "--no-data", is_flag=True, help="Leave your data out of everything that is written."
)
target_argument = click.argument(
    "target", nargs=-1, type=click.UNPROCESSED, metavar="(SCRIPT | -m MODULE | COMMAND) [ARGS]..."
)


class Launching(click.Command):
    """Options end at the script, the command or `-m`, as they do for `python`."""

    allow_interspersed_args = False

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [param for param in self.params if isinstance(param, click.Option)]
        valued = {name for option in options if not option.is_flag for name in option.opts}
        place = 0
        while place < len(args) and args[place].startswith("--") and args[place] != "--":
            place += 2 if args[place] in valued else 1
        if args[place : place + 1] == ["-m"]:
            args = [*args[:place], "--", *args[place:]]
        return super().parse_args(ctx, args)
