"""Lets a subclass of Tensor be constructed under a dispatch mode, as `causal_lower_right` does.

torch's constructor runs a kernel and then gives its class to the result. It refuses when a mode has
already made that result a plain Tensor in Python, so the mode has to hand back the right class.
"""

import dis
import inspect
import sys
from collections import ChainMap
from types import FrameType
from typing import Any

import torch

from torchlens_nb.internals import torch_private
from torchlens_nb.internals.interpreter import position_in_source
from torchlens_nb.internals.reliances import reliance

CONSTRUCTOR_KERNELS = frozenset({"empty", "alias", "lift_fresh"})
_LOADS_NAME = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")


def as_constructed(result: torch.Tensor, frame: FrameType) -> torch.Tensor:
    """The result as an instance of the Tensor subclass that `frame` is calling, if it calls one."""
    while frame.f_back and frame.f_code.co_filename == torch_private.__file__:
        frame = frame.f_back
    code = frame.f_code
    in_new = code.co_name == "__new__" and code.co_argcount
    kind = frame.f_locals.get(code.co_varnames[0]) if in_new else _callee(frame)
    if not isinstance(kind, type) or not issubclass(kind, torch.Tensor) or kind is torch.Tensor:
        return result
    return result.as_subclass(kind)


def _callee(frame: FrameType) -> Any:
    """What the frame is calling, when that is written as a name or a dotted name."""
    line, _, column, _ = position_in_source(frame)
    callee = None
    for step in dis.get_instructions(frame.f_code):
        place = step.positions
        if step.offset < frame.f_lasti and place and (place[0], place[2]) == (line, column):
            if step.opname.startswith(_LOADS_NAME):
                callee = ChainMap(frame.f_locals, frame.f_globals).get(step.argval)
            elif step.opname in _LOADS_ATTRIBUTE:
                callee = inspect.getattr_static(callee, step.argval, None)
    return callee


@reliance("how a subclass of Tensor is constructed")
def CONSTRUCTORS() -> bool:
    class Constructing(torch_private.DispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = func(*args, **kwargs or {})
            is_constructor = func.overloadpacket.__name__ in CONSTRUCTOR_KERNELS
            return as_constructed(result, sys._getframe(1)) if is_constructor else result

    class Subclass(torch.Tensor):
        pass

    plain = torch.ones(1, dtype=torch.get_default_dtype(), device="cpu")
    with torch_private.dispatch_mode_installed(Constructing()):
        return type(Subclass(plain)) is Subclass
