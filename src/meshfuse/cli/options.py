"""What the options of all commands share."""

import copy
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

Overwrite = Annotated[
    bool,
    typer.Option("--overwrite", help="Replace an output that is no earlier result of this run."),
]


class Command(TyperCommand):
    """Refuses two values for an option that takes one. Typer would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # A copy of the command in which those options may be repeated keeps all their values.
        lenient = copy.copy(self)
        lenient.params = [copy.copy(parameter) for parameter in self.params]
        singles = [
            option
            for option in lenient.params
            if isinstance(option, TyperOption) and not (option.multiple or option.is_flag)
        ]
        for option in singles:
            option.multiple = True
        given, *_ = lenient.make_parser(ctx).parse_args(args=list(args))
        for option in singles:
            values = given.get(option.name or "")
            if isinstance(values, list) and len(set(values)) > 1:
                raise typer.BadParameter(
                    f"it is given {len(values)} times, and takes one value", ctx, option
                )
        return super().parse_args(ctx, args)
