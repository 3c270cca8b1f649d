"""Changes to Triton's interpreter, in which the kernels run where there is no GPU."""

import dataclasses
import operator

import triton.language as tl
from triton.runtime import interpreter


def keep_booleans():
    """It broadcasts a comparison of scalars in their own dtype.

    From Triton 3.9 it then refuses a mask such as `(row < rows) & (part == 0)`, which compiles.
    """
    splat = interpreter.InterpreterBuilder.create_splat

    def keeping_booleans(builder, kind, scalar):
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return splat(builder, kind, scalar)

    interpreter.InterpreterBuilder.create_splat = keeping_booleans


def skip_idle_work():
    """Half of its time goes on two things that have no effect.

    It tests each integer operation for overflow, though it ignores assertions. And it patches the
    language again at each call of a function, though the patches last until the launch ends.
    """
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        visible = frozenset(v for v in function.__globals__.values() if v is tl or v is tl.core)
        if visible in patched:
            return None
        patched.add(visible)
        return patch(function)

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _remembered(function, key_of):
    """Triton's types and shapes cannot all be hashed, so `functools.cache` will not do."""
    known = {}

    def from_memory(*arguments):
        if (key := key_of(*arguments)) not in known:
            known[key] = function(*arguments)
        return known[key]

    return from_memory


def remember_types():
    """Much of the rest goes on building the same few types and shapes for each new tile."""

    def attributes(kind):
        initialise = kind.__init__

        def of_new_object(*arguments):
            initialise(new := object.__new__(kind), *arguments)
            return vars(new)

        return of_new_object

    of_tile = _remembered(attributes(tl.tensor), lambda _, kind: kind.name)
    of_type = _remembered(
        attributes(tl.block_type), lambda kind, shape: (kind.name, *map(operator.index, shape))
    )
    tl.tensor.__init__ = lambda self, handle, type: vars(self).update(
        of_tile(None, type), handle=handle
    )
    tl.block_type.__init__ = lambda self, *arguments: vars(self).update(of_type(*arguments))
    interpreter._get_np_dtype = _remembered(interpreter._get_np_dtype, lambda kind: kind.name)
