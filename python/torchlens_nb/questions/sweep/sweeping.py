"""Makes the tries of a sweep, one at a time or stacked into larger batches.

A stacked pass repeats the inputs once for each try, and once more for a control that gets no
change. Its results count only if the control gives the baseline, and one try of the sweep gives
what it does alone. Otherwise the tries run one at a time, so stacking decides the time alone.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch

from torchlens_nb.capture.interventions import Action, Intervention, PlacedAction, ValuePlace
from torchlens_nb.capture.module_values import tensors_given
from torchlens_nb.capture.values.free_memory import free_memory
from torchlens_nb.errors import TorchLensError, UsageError
from torchlens_nb.observe.observer import Args, Kwargs
from torchlens_nb.questions.sweep.reuse import Reuse, ReuseSurvey
from torchlens_nb.questions.sweep.visiting import Runner
from torchlens_nb.rerun.iterators import moved
from torchlens_nb.rerun.snapshots import rebuild
from torchlens_nb.rerun.undo import State

# Past this, a larger batch is no faster, and it has more of the model left to run.
MAX_STACKED = 32
# After this many stacked passes in a row have been no use, no more are tried.
MAX_FAILURES = 2
# In units of the precision of the values, relative to the largest result; and at most in all.
ROUNDING, MAX_ROUNDING = 1000, 0.02


class Try(NamedTuple):
    place: ValuePlace
    # Along the axis `over`. None changes the whole value.
    part: int | None


class StackingError(TorchLensError):
    """These tries cannot be stacked, or give other results when they are."""


class Sweeper:
    def __init__(
        self,
        runner: Runner,
        model: Callable[..., Any],
        inputs: tuple[Args, Kwargs],
        action: Action,
        metric: Callable[[Any], Any],
        over: int | None,
    ) -> None:
        """Runs the baseline, which finds the sites."""
        self._runner, self._inputs, self._metric, self._over = runner, inputs, metric, over
        self._rule = Intervention(runner.selector, action)
        self._state = State(model, inputs)
        # How many tries ran one at a time, and why if they were meant to be stacked.
        self.obstacle = ""
        self.alone = 0
        # Holds False once a try has agreed with its own run, and True once one has with reuse.
        self._checked_with: set[bool] = set()
        self._failures = 0

        self._shapes: dict[ValuePlace, torch.Size] = {}
        self.tries: list[Try] = []
        # Those that leave the value as it is, such as a patch before the prompts first differ.
        self._idle: set[Try] = set()
        self._precision = torch.finfo(torch.float64).eps
        self._survey = ReuseSurvey()
        self._output_shapes: list[torch.Size] = []
        # That of the results: float32, unless the metric gives float64.
        self.dtype = torch.float32
        with self._undone(guarded=True):
            output = runner.run(*inputs, self._note_site, self._survey)
            self.keys = runner.keys_of(list(self._shapes))
            rebuild(output, torch.Tensor, self._note_output)
            self._baseline = self._rows(output)
        self.unrepeatable = moved(self._state.positions)
        self.baseline = self._baseline.mean().to(self.dtype).item()
        self._scale = self._baseline.nan_to_num(0, 0, 0).abs().max().item()
        self._reuse = Reuse(set() if runner.needs_ops else self._survey.skippable())

    def results(self, batch_dim: int | None) -> Iterator[tuple[Try, float]]:
        to_run = [one for one in self.tries if one not in self._idle]
        width = 1 if batch_dim is None else self._width(to_run, batch_dim)
        yield from ((one, self.baseline) for one in self._idle)
        for start in range(0, len(to_run), width):
            tries = to_run[start : start + width]
            stacked = None
            if batch_dim is not None and width > 1 and self._failures < MAX_FAILURES:
                stacked = self._stack_if_possible(tries, width + 1, batch_dim)
            for at, one in enumerate(tries):
                rows = self._alone(one) if stacked is None else stacked[at]
                self.alone += stacked is None
                yield one, rows.mean().item()

    @property
    def _rounding(self) -> float:
        return min(ROUNDING * self._precision, MAX_ROUNDING)

    def _note_site(self, tensor: torch.Tensor, place: ValuePlace) -> torch.Tensor:
        self._shapes[place] = tensor.shape
        if tensor.is_floating_point():
            self._precision = max(self._precision, torch.finfo(tensor.dtype).eps)
        tries = [Try(place, part) for part in self._parts(place)]
        self.tries += tries
        # A function of the user's may give another result each time.
        if isinstance(self._rule.action, PlacedAction):
            same = self._rule.apply(tensor, place) == tensor
            self._idle.update(one for one in tries if self._part_of(same, one).all())
        return tensor

    def _part_of(self, value: torch.Tensor, one: Try) -> torch.Tensor:
        if self._over is None or one.part is None:
            return value
        return value.select(self._over, one.part)

    def _note_output(self, tensor: torch.Tensor) -> torch.Tensor:
        self._output_shapes.append(tensor.shape)
        return tensor

    def _parts(self, place: ValuePlace) -> Sequence[int | None]:
        shape = self._shapes[place]
        if self._over is None:
            return [None]
        if not -len(shape) <= self._over < len(shape):
            raise UsageError(f"over={self._over}, but {place} has shape {list(shape)}")
        return range(shape[self._over])

    @contextmanager
    def _undone(self, guarded: bool = False) -> Iterator[None]:
        """The baseline finds what the model writes to, so the later passes need no guard."""
        __tracebackhide__ = True
        with self._state.undone(guarded):
            self._state.make_dropout_repeatable()
            yield

    def _rows(self, output: Any) -> torch.Tensor:
        with torch.no_grad():
            result = self._metric(output)
        if getattr(result, "dtype", None) is torch.float64:
            self.dtype = torch.float64
        try:
            # MPS gives zeros when it moves to the CPU and to float64 in one call.
            on_host = result.cpu() if isinstance(result, torch.Tensor) else result
            rows = torch.as_tensor(on_host, dtype=torch.float64, device="cpu").detach().clone()
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(f"metric returned a {type(result).__name__}, not numbers") from None
        if rows.squeeze().ndim > 1 or not rows.numel():
            raise UsageError(
                f"metric returned shape {list(rows.shape)}, not one number for each row"
            )
        return rows.flatten()

    def _change(self, value: torch.Tensor, one: Try) -> None:
        """The action sees the whole value of one try, and its part of the result is written."""
        changed = self._rule.apply(value, one.place)
        self._part_of(value, one).copy_(self._part_of(changed, one))

    def _alone(self, one: Try) -> torch.Tensor:
        reached = []

        def visit(tensor: torch.Tensor, place: ValuePlace) -> torch.Tensor:
            if place == one.place:
                reached.append(place)
                self._change(tensor := tensor.clone(), one)
            return tensor

        # The metric is inside, since it may read what the model's hooks have collected.
        with self._undone():
            output = self._runner.run(*self._inputs, visit)
            if not reached:
                raise UsageError(
                    f"{one.place} was in the first run but not in a later one; the model takes "
                    "another path for a reason that cannot be wound back"
                )
            return self._rows(output)

    def _width(self, tries: Sequence[Try], batch_dim: int) -> int:
        """How many tries go in a pass: whole sites if they fit in half of the free memory."""
        given = tensors_given(*self._inputs)
        batched = [tensor for tensor in given if -tensor.ndim <= batch_dim < tensor.ndim]
        if not batched:
            raise UsageError(f"batch_dim={batch_dim}, but no tensor among the inputs has that axis")
        self._batch = batched[0].shape[batch_dim]
        # What a module returns is taken to be half of what it needs.
        sites = sum(4 * shape.numel() for shape in self._shapes.values())
        cost = 2 * max(self._survey.output_bytes, sites, 1)
        room = min(free_memory(batched[0].device) // 2 // cost - 1, MAX_STACKED)
        if room < 2:
            self.obstacle = "two would not fit in half of the free memory"
            return 1
        group = sum(one.place == tries[0].place for one in tries) or 1
        group *= max(MAX_STACKED // 2 // group, 1)
        passes = -(-group // room)
        return max(min(-(-group // passes), len(tries)), 1)

    def _stack_if_possible(
        self, tries: Sequence[Try], copies: int, batch_dim: int
    ) -> torch.Tensor | None:
        while True:
            reused = self._reuse.in_use
            try:
                rows = self._stack(tries, copies, batch_dim)
                self._check(tries, rows, reused)
                self._failures = 0
                return rows
            # An error that stacking did not cause is raised again when the try runs alone.
            except Exception as error:
                self._reuse.forget(for_good=reused)
                if not reused:
                    self._failures += 1
                    own = isinstance(error, StackingError)
                    self.obstacle = (
                        f"{error}" if own else f"a stacked batch raised {type(error).__name__}"
                    )
                    return None

    def _stack(self, tries: Sequence[Try], copies: int, batch_dim: int) -> torch.Tensor:
        """The metric's numbers for each try, and then for the controls."""

        def repeat(tensor: torch.Tensor) -> torch.Tensor:
            has_batch = tensor.shape[batch_dim:][:1] == (self._batch,) and tensor.ndim >= -batch_dim
            return torch.cat([tensor] * copies, batch_dim) if has_batch else tensor

        waiting = {one.place for one in tries}

        def visit(tensor: torch.Tensor, place: ValuePlace) -> torch.Tensor:
            if place in waiting:
                waiting.remove(place)
                self._reuse.value_changed()
                axis = _grown_axis(tensor.shape, self._shapes[place], copies)
                if axis is None:
                    raise StackingError(f"{place} has no axis that grows with the batch")
                tensor = tensor.clone()
                shares = tensor.chunk(copies, axis)
                own = [at for at, one in enumerate(tries) if one.place == place]
                # Until its change, a try has the values of the control, if this share is its own.
                if not _alike(shares[own[0]], shares[-1], self._rounding):
                    raise StackingError(
                        f"the copies of a stacked batch differ at {place}, as when its batch axis "
                        "is merged into another or the model draws random numbers"
                    )
                for at in own:
                    self._change(shares[at], tries[at])
            return tensor

        args, kwargs = rebuild(self._inputs, torch.Tensor, repeat)
        with self._undone():
            with self._reuse.one_pass():
                output = self._runner.run(args, kwargs, visit, self._reuse)
            if waiting:
                raise StackingError(f"a stacked batch does not reach {waiting.pop()}")
            return self._stacked_rows(output, copies)

    def _stacked_rows(self, output: Any, copies: int) -> torch.Tensor:
        with suppress(Exception):
            return self._rows(output).view(copies, len(self._baseline))
        # The metric may hold something for each row of the user's own batch, such as its answers.
        return torch.stack([self._rows(self._share(output, at, copies)) for at in range(copies)])

    def _share(self, output: Any, at: int, copies: int) -> Any:
        """One try's part of a stacked output."""
        shapes = iter(self._output_shapes)

        def share(tensor: torch.Tensor) -> torch.Tensor:
            axis = _grown_axis(tensor.shape, next(shapes), copies)
            return tensor if axis is None else tensor.chunk(copies, axis)[at]

        return rebuild(output, torch.Tensor, share)

    def _check(self, tries: Sequence[Try], rows: torch.Tensor, reused: bool) -> None:
        self._scale = max(self._scale, rows.nan_to_num(0, 0, 0).abs().max().item())
        tolerance = self._scale * self._rounding
        pairs = [(rows[-1], self._baseline)]
        effects = (rows[: len(tries)] - self._baseline).abs().amax(1).nan_to_num(torch.inf)
        strongest = int(effects.argmax())
        # A try that changes nothing would agree whatever stacking does.
        telling = effects[strongest] > tolerance
        if reused not in self._checked_with:
            pairs.append((rows[strongest], self._alone(tries[strongest])))
        for stacked, alone in pairs:
            if not torch.allclose(stacked, alone, 0, tolerance, equal_nan=True):
                raise StackingError(
                    "stacking moves a result, as when rows of a batch affect each other or the "
                    "model draws random numbers"
                )
        if telling:
            self._checked_with.add(reused)


def _alike(one: torch.Tensor, other: torch.Tensor, rounding: float) -> bool:
    if torch.equal(one, other):
        return True
    largest = other.nan_to_num(0, 0, 0).abs().max().item() if other.is_floating_point() else 0
    return torch.allclose(one, other, 0, rounding * largest, equal_nan=True)


def _grown_axis(stacked: torch.Size, single: torch.Size, copies: int) -> int | None:
    for axis, length in enumerate(single):
        if stacked == (*single[:axis], length * copies, *single[axis + 1 :]):
            return axis
    return None
