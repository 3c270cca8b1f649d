"""What the options of all commands share."""

import copy
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

Overwrite = Annotated[
    bool,
    typer.Option("--overwrite", help="Replace an output that is no earlier result of this run."),
]


def _with_repeats(words: list[str], options: list[TyperOption]) -> list[str]:
    """`--input a b` as `--input a --input b`, which is how a shell hands over a pattern."""
    by_name = {name: option for option in options for name in option.opts}
    result: list[str] = []
    repeatable, is_value = None, False
    for word in words:
        if is_value:
            is_value = False
        elif word.startswith("-"):
            name, equals, _ = word.partition("=")
            option = by_name.get(name)
            is_value = option is not None and not option.is_flag and not equals
            repeatable = name if option is not None and option.multiple else None
        elif repeatable is not None:
            result.append(repeatable)
        result.append(word)
    return result


class Command(TyperCommand):
    """Refuses two values for an option that takes one. Typer would keep only the last.

    In a command without positional arguments, a repeatable option takes all the words after it.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [parameter for parameter in self.params if isinstance(parameter, TyperOption)]
        if len(options) == len(self.params):
            args = _with_repeats(args, options)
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
