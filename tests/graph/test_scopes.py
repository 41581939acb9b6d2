"""Scopes against the trace that they are cut from."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torchlens_nb as tl
from tests.graph.models import Stack, stack
from torchlens_nb.analysis.summary import summary_of
from torchlens_nb.errors import KeyLookupError
from torchlens_nb.graph.embed import embed
from torchlens_nb.graph.outline import MAX_WIDTH
from torchlens_nb.graph.overview import overview_of
from torchlens_nb.graph.schema import OUTSIDE, ROOT
from torchlens_nb.graph.scopes import root_node, scope_of


def all_scopes(log):
    embedded = embed(log.recording, max_ops=None)
    return embedded.overview.scopes + embedded.scopes


def titles(scope):
    return [node.title for node in scope.nodes]


def node_of(log, title):
    return next(node for scope in all_scopes(log) for node in scope.nodes if node.title == title)


class Program(nn.Module):
    """Each step adds two earlier values, or hands them to a program of its own."""

    def __init__(self, steps):
        super().__init__()
        self.operands = [(a, b) for a, b, _ in steps]
        self.inner = nn.ModuleList(inner and Program(inner) for _, _, inner in steps)

    def forward(self, *values):
        for (a, b), inner in zip(self.operands, self.inner, strict=True):
            values += ((inner or torch.add)(values[-1 - a % len(values)], values[b % len(values)]),)
        return values[-1]


def steps_of(inner):
    return st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9), inner), min_size=1, max_size=8)


@settings(max_examples=60)
@given(steps_of(st.none() | steps_of(st.none() | steps_of(st.none()))))
def test_scopes_hold_every_op_once_and_exactly_the_real_edges(steps):
    log = tl.trace(Program(steps), torch.ones(1), torch.ones(1))
    ops, scopes = log.recording.document.ops, all_scopes(log)
    leaves = [node for scope in scopes for node in scope.nodes if not node.scope]
    assert sorted(node.key for node in leaves) == sorted(op.label for op in ops)
    for scope in scopes:
        owner = {op: at for at, it in enumerate(scope.nodes) for op in range(it.start, it.stop)}
        real = {
            (owner.get(parent, OUTSIDE), owner.get(op.index, OUTSIDE), parent)
            for op in ops
            for parent in op.parents
        }
        drawn = {(edge.source, edge.target, op) for edge in scope.edges for op in edge.ops}
        assert drawn == {edge for edge in real if edge[0] != edge[1]}


def test_repeated_blocks_fold_and_edges_carry_shapes():
    recording = stack(12).recording
    root = scope_of(recording, ROOT)
    assert titles(root) == ["x", "mask", "embed", "h.0-11", "head", "output_1"]
    assert [edge.label for edge in root.edges if edge.source != 1] == ["3×2", "3×4", "3×4", "3×5"]
    fold = root.nodes[3]
    assert (fold.kind, fold.repeats, fold.subtitle) == ("fold", 12, "Block")
    assert titles(scope_of(recording, fold.scope)) == [f"h.{at}" for at in range(12)]


def test_a_block_that_differs_stays_out_of_the_fold():
    model = Stack(5)
    model.h[4].mlp[1] = nn.Tanh()
    log = tl.trace(model, torch.ones(3, 2), torch.ones(3, 1))
    assert titles(scope_of(log.recording, ROOT))[3:5] == ["h.0-3", "h.4"]


@pytest.mark.parametrize(("steps", "folded"), [(7, False), (8, True)])
def test_a_long_recurrence_folds_and_its_inputs_make_no_hairball(steps, folded):
    def run(cell, xs, state):
        for x in xs.unbind():
            state = cell(x, state)
        return state

    log = tl.trace(run, nn.GRUCell(2, 2), torch.ones(steps, 1, 2), torch.ones(1, 2))
    root = scope_of(log.recording, ROOT)
    assert ("GRUCell:1-8" in titles(root)) == folded
    if folded:
        edges = scope_of(log.recording, node_of(log, "GRUCell:1-8").scope).edges
        assert sum(edge.far for edge in edges) == steps - 1


def test_a_shared_module_is_named_without_the_address_of_its_first_owner():
    model = Stack(2)
    model.h[1].norm = model.h[0].norm
    log = tl.trace(model, torch.ones(3, 2), torch.ones(3, 1))
    assert titles(scope_of(log.recording, node_of(log, "h.1").scope))[0] == "norm:2"


def test_a_mask_into_every_block_is_drawn_once():
    log = stack(12)
    edges = scope_of(log.recording, node_of(log, "h.0-11").scope).edges
    masks = [edge for edge in edges if edge.outside == "mask"]
    assert [edge.far for edge in masks] == [False] + [True] * 11
    assert not any(edge.far for edge in edges if edge not in masks)


def test_a_cache_leaves_a_block_as_a_named_stub():
    class Layer(nn.Module):
        def forward(self, x):
            keys = x.exp()
            return keys.sin().cos().tanh().neg(), keys

    def model(x, layer):
        x, keys = layer(x)
        return {"logits": x.abs(), "cache": keys}

    log = tl.trace(model, torch.ones(2), Layer())
    edges = scope_of(log.recording, node_of(log, "Layer").scope).edges
    assert [(edge.source, edge.outside) for edge in edges if edge.far] == [(0, "cache")]


def test_no_scope_of_a_flat_trace_is_too_wide():
    def flat(x):
        for _ in range(3000):
            x = x.sin()
        return x

    log = tl.trace(flat, torch.ones(1))
    scopes = all_scopes(log)
    assert max(len(scope.nodes) for scope in scopes) <= MAX_WIDTH
    assert sum(not node.scope for scope in scopes for node in scope.nodes) == 3002
    cut = embed(log.recording, max_ops=100)
    assert cut.document is None
    assert 0 < cut.omitted_scopes < len(scopes)


def test_totals_are_those_of_the_card():
    log = stack()
    root = root_node(log.recording)
    assert (root.params, root.flops) == (log.num_params, log.flops)
    assert root.output_bytes == summary_of(log.recording).rows[0].output_bytes


def test_unknown_is_not_zero_and_only_views_are_plumbing():
    log = tl.trace(lambda x: x.t().erfinv().mul_(2), torch.zeros(2, 3))
    view, unknown, write = scope_of(log.recording, ROOT).nodes[1:4]
    assert (view.flops, view.output_bytes, view.plumbing) == (0, 0, True)
    assert (unknown.flops, unknown.output_bytes, unknown.plumbing) == (None, 24, False)
    assert not write.plumbing


def test_the_empty_start_of_a_cache_is_plumbing():
    log = tl.trace(lambda x: torch.cat([torch.tensor([]), torch.ones(1), x]), torch.ones(2))
    assert [node.title for node in scope_of(log.recording, ROOT).nodes if node.plumbing] == [
        "tensor_1_1"
    ]


def test_it_opens_on_the_first_bad_op_with_the_edge_into_it_marked():
    log = stack(spoiled=3)
    overview = overview_of(log.recording)
    assert overview.selected.key == log["h.3.mlp.0"].label
    assert [titles(scope)[0] for scope in overview.scopes] == ["x", "h.0", "norm", "mlp.0"]
    blocks, mlp = overview.scopes[1], overview.scopes[3]
    assert [node.health for node in blocks.nodes] == ["finite"] * 3 + ["bad"] * 3
    assert [edge.state for edge in mlp.edges] == ["fault", "bad", "bad", "bad"]


def test_it_opens_on_the_failed_call():
    options = tl.options.CaptureOptions(on_error="return")
    log = tl.trace(Stack(), torch.ones(3, 2), torch.ones(7), options=options)
    overview = overview_of(log.recording)
    failed = overview.scopes[-1].nodes[-1]
    assert (failed.kind, failed.health, failed.key) == ("failed", "bad", log.failed_op.label)
    assert overview.selected.key == failed.key


def test_the_op_where_a_nan_gradient_began_is_marked():
    log = tl.trace(lambda x: (x.sqrt() * 0).sum(), torch.zeros(2), backward=True)
    nodes = scope_of(log.recording, ROOT).nodes
    assert [node.key for node in nodes if node.health == "bad"] == ["sqrt_1_1"]


def test_a_healthy_model_opens_on_its_backbone():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = Stack()

        def forward(self, x):
            return self.body(x, x[:, :1])

    with torch.device("meta"):
        overview = overview_of(tl.trace(Wrapper(), torch.ones(3, 2)).recording)
    assert overview.selected is None
    assert titles(overview.scopes[-1]) == ["embed", "h.0-5", "head"]
    assert overview.root.health == "unchecked"


@pytest.mark.parametrize("scope", ["", "x", "-1", "999", "0/99", "0/-1", "0/0"])
def test_an_unknown_scope_is_named(scope):
    with pytest.raises(KeyLookupError, match=f"no scope '{scope}'"):
        scope_of(stack(3).recording, scope)
