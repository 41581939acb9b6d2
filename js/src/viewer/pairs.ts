/**
 * Pairs the ops and module calls of two snapshots.
 *
 * This is less than Python's matcher, which also weighs and follows renames. Beyond what is certain,
 * it guesses only where a row has grown or shrunk, and says so.
 */

import { CertainPairs, type Gap } from "./certain";
import { type Both, both, type Graph, groupBy, type Item, type Side } from "./graph";

/** Items that have no partner. They were added or removed only if that is `certain`. */
export interface Unpaired {
  side: Side;
  item: Item;
  certain: boolean;
}

export class Pairs {
  /** For each side, the partners of its items. */
  readonly partners: Both<Map<Item, Item>> = [new Map(), new Map()];
  readonly unpaired: Unpaired[];
  /** The items of `before` whose partner, or lack of one, is a guess. */
  readonly doubtful = new Set<Item>();
  /** For each side and each item that is taken to be added or removed, all that may be instead. */
  readonly candidates: Both<Map<Item, Item[]>> = [new Map(), new Map()];
  private readonly gaps: Gap[] = [];

  constructor(readonly graphs: Both<Graph>) {
    this.join(~0, ~0);
    // The loop also reaches the calls that it pairs.
    for (const [a, b] of this.partners[0]) if (a < 0) this.pairInside(~a, ~b);
    this.unpaired = this.judgeGaps();
  }

  private join(a: Item, b: Item): void {
    this.partners[0].set(a, b);
    this.partners[1].set(b, a);
  }

  private pairInside(...calls: Both<number>): void {
    const row = new CertainPairs(this.graphs, calls);
    if (this.doubtful.has(~calls[0])) for (const item of row.items[0]) this.doubtful.add(item);
    for (const gap of row.stretches(row.items)) this.guess(row, gap);
    for (const [a, b] of row.partners[0]) this.join(a, b);
    for (const gap of row.stretches(row.items)) this.gaps.push(gap);
  }

  /** Pairs the two ends of a gap in order, if that leaves nothing over on its shorter side. */
  private guess(row: CertainPairs, gap: Gap): void {
    const [shorter, side] = gap[0].length < gap[1].length ? ([0, 1] as const) : ([1, 0] as const);
    const size = gap[shorter].length;
    const at = (nth: number) => both((each) => gap[each].at(nth) as Item);
    const alike = (level: number, nth: number) =>
      row.rows[0].key(at(nth)[0], level) === row.rows[1].key(at(nth)[1], level);
    // A module of another class in the place of the old one is compared with it.
    const renewed = (nth: number) =>
      at(nth).every((item) => item < 0) &&
      this.graphs[0].name(~at(nth)[0]) === this.graphs[1].name(~at(nth)[1]);
    const even = size === gap[side].length;
    const tests = even ? [renewed] : [0, 1].map((level) => (nth: number) => alike(level, nth));
    for (const test of size ? tests : []) {
      let [head, tail] = [0, 0];
      while (head < size && test(head)) head += 1;
      while (head + tail < size && test(-1 - tail)) tail += 1;
      if (head + tail < size || (even && size > 1)) continue;
      for (let nth = -tail; nth < head; nth++) row.join(at(nth));
      for (const item of gap[0]) this.doubtful.add(item);
      const likes = groupBy(gap[side], (item) => row.rows[side].key(item, 1));
      for (const item of gap[side].slice(head, gap[side].length - tail)) {
        this.candidates[side].set(item, likes.get(row.rows[side].key(item, 1)) ?? []);
      }
      return;
    }
  }

  private judgeGaps(): Unpaired[] {
    const [before, after] = this.graphs;
    // Whatever is left over anywhere may have moved, or been renamed.
    const sortsIn = (graph: Graph, item: Item) => [item, ...graph.span(item)].map(graph.sortOf);
    const left = both(
      (side) =>
        new Set(
          this.gaps.flatMap((gap) => gap[side].flatMap((it) => sortsIn(this.graphs[side], it))),
        ),
    );
    const whole = this.graphs.every(({ document }) => document.outcome === "complete");
    const alone = (side: Side, item: Item) =>
      whole && !sortsIn(this.graphs[side], item).some((sort) => left[1 - side]?.has(sort));
    // What a module of another class does in place of the old one is neither added nor removed.
    const inNewClass = (side: Side, item: Item) => {
      const [own, other] = side ? [after, before] : [before, after];
      const caller = item < 0 ? (own.call(~item).parent ?? 0) : own.op(item).call;
      return (
        !!caller && own.sortOf(~caller) !== other.sortOf(this.partners[side].get(~caller) ?? ~0)
      );
    };
    const inBefore = (ops: number[] = []) => ops.map((op) => this.partners[1].get(op));
    return this.gaps.flatMap((gap) => {
      const [[a = -1, ...moreBefore], [b = -1, ...moreAfter]] = gap;
      if (
        a >= 0 &&
        b >= 0 &&
        !moreBefore.length &&
        !moreAfter.length &&
        alone(0, a) &&
        alone(1, b)
      ) {
        // One op took the place of another, between the same neighbours.
        const sameOperands = `${inBefore(after.op(b).parents)}` === `${before.op(a).parents ?? []}`;
        if (
          sameOperands &&
          inBefore(after.readers[b]).some((op) => before.readers[a]?.includes(op ?? -1))
        ) {
          this.join(a, b);
          return [];
        }
      }
      return both((side) =>
        gap[side].map((item) => ({
          side,
          item,
          certain: !gap[1 - side]?.length && alone(side, item) && !inNewClass(side, item),
        })),
      ).flat();
    });
  }
}
