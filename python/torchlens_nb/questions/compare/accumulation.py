"""The verdict on runs with different numbers of backward passes, as under gradient accumulation."""

import math

from torchlens_nb.analysis.matching.changes import Change
from torchlens_nb.analysis.wording import describe_place
from torchlens_nb.questions.compare.gradients import Gradients, norm_of
from torchlens_nb.questions.compare.outcome import NOTHING_FOUND, Diff
from torchlens_nb.questions.compare.params import ParamPair, pair_unpaired, unpaired
from torchlens_nb.questions.compare.values import Error, Tolerance
from torchlens_nb.records.wording import counted
from torchlens_nb.tensors.facts import FLOATING


def judge_accumulation(found: Diff, passes: list[int], tolerance: Tolerance) -> None:
    """Runs that split a batch in different ways have other losses, and should have one gradient."""
    gradients, ops = Gradients(found, tolerance), found.after.document.ops
    old, new = (side.document.params for _, side in found.sides())
    readers = unpaired(found, [])
    names = {(old[a].address, old[a].shape): a for a in readers[0]}
    params = [
        ParamPair(a, b, reader)
        for b, reader in readers[1].items()
        if (a := names.get((new[b].address, new[b].shape))) is not None
    ]
    params += pair_unpaired(found, params, gradients.rtol)
    found.first_divergence, found.findings, found.records = None, {}, found.section("condition")
    found.notices.clear()
    for index in [index for index in found.errors if found.diverges(index)]:
        del found.errors[index], found.pairs[index]
    agreeing, factors = [], []
    for a, b, reader, alignment in params:
        result = gradients.check("param_grad", a, b, alignment, [reader])
        if isinstance(result, Error) and not result.differing:
            agreeing.append(result.relative)
        elif result is not None:
            change = Change(
                "observation", "gradient", new[b].address, str(result), [], [ops[reader].label]
            )
            found.records.append(change)
            found.first_gradient_divergence = max(reader, found.first_gradient_divergence or 0)
            factors.append(norm_of(new[b]) / (norm_of(old[a]) or math.inf))
    gradients.check_unpaired(params)
    gradients.note_left_out()
    how = f"{counted(passes[1], 'backward pass', 'backward passes')} against {passes[0]:,}"
    found.notices.append(f"With {how}, the runs are judged by the gradients of their weights.")
    if not factors:
        found.status = "equal" if agreeing and not found.caveats else "inconclusive"
        found.headline = NOTHING_FOUND
        if found.status == "equal":
            weights, worst = counted(len(agreeing), "weight"), max(agreeing)
            found.headline = (
                f"Equal by the gradients of {weights}, to a relative error of {worst:.2g}"
            )
        return
    found.status, found.first_divergence = "different", found.first_gradient_divergence
    found.headline = f"The gradients of {counted(len(factors), 'weight')} differ"
    if not agreeing and math.isclose(min(factors), max(factors), rel_tol=4 * gradients.rtol):
        found.headline = f"Every gradient is {factors[0]:.3g} times that in before"
        found.findings["try"] = "divide each loss by the number of pieces, once"
    elif (first := _first_unmatched_layer(found)) is not None:
        found.first_divergence = first
        found.headline += f"; values first diverge at {describe_place(found.after, ops[first])}"
        found.findings["try"] = "look for dropout, and for statistics over the batch"
    else:
        found.findings["try"] = "weigh each loss by its share of the rows or tokens that count"


def _first_unmatched_layer(found: Diff) -> int | None:
    """An op that both runs make on operands that agree, with other results. No loss counts."""
    paired = {*found.pairs.values()}
    unmatched = {op.func for op in found.before.document.ops if op.index not in paired}
    for op in found.after.document.ops:
        is_layer = op.shape and op.dtype in FLOATING and op.func in unmatched and op.aliases is None
        reads_pairs = op.parents and all(parent in found.pairs for parent in op.parents)
        if is_layer and reads_pairs and op.index not in found.pairs:
            return op.index
    return None
