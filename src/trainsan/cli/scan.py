"""`trainsan scan`"""

from __future__ import annotations

from typing import Any

import click

from trainsan.cli import launching
from trainsan.launch.target import resolve
from trainsan.launch.verdict import exit_status
from trainsan.scan.summary import publish
from trainsan.scan.supervising import scan
from trainsan.watching import workspace
from trainsan.watching.options import Options


@click.command("scan", cls=launching.Launching)
@launching.out_option
@launching.exclude_option
@launching.no_data_option
@launching.target_argument
def command(target: tuple[str, ...], **settings: Any) -> int:
    """List every bad sample in an unchanged script's loaders, without training or saving."""
    words = resolve(target)
    options = workspace.prepare(Options(**settings))
    return exit_status(publish(options, scan(words, options)))
