"""The rule `compiled_differs`: compiled code gives other results than the eager pass.

`tl.check` finds it, in `questions/check/compiled/`. Fusion changes rounding, so both sides are held
to a run in a wider float, and the compiled side must be much further from it than the eager one.
"""

from torchlens_nb.rules.registry import define

RULE = define(
    "compiled_differs",
    "experiment",
    "The compiled code gives other results than the eager pass",
    "keep this part out of the compiler with torch.compiler.disable, and report it to the "
    "backend's makers",
    order=2,
)
