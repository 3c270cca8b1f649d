"""What the options of all commands share."""

from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

Overwrite = Annotated[
    bool,
    typer.Option("--overwrite", help="Replace an output that is no earlier result of this run."),
]


class Command(TyperCommand):
    """Refuses an option that takes one value and is given twice. Typer would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(args=list(args))
        for option, count in Counter[Any](given).items():
            if count > 1 and not option.multiple and not option.is_flag:
                raise typer.BadParameter(
                    f"it is given {count} times, and takes one value", ctx, option
                )
        return super().parse_args(ctx, args)
