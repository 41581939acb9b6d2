/**
 * Pairs the ops and module calls of two snapshots, where that is certain.
 *
 * This is far less than Python's matcher, which also weighs and guesses. Here things pair only when
 * their keys are equal and nothing else competes. The key that follows the dataflow is the
 * fingerprint that Python stored; an older file has none, and more of it stays unmatched.
 */

import type { Snapshot } from "../generated/export/snapshots";
import type { CallRecord, ModuleRecord, OpRecord } from "../generated/records/schema";
import { Records } from "../sources/records";

/** An op's position, or `~position` of a module call. */
type Item = number;
type Both<T> = [before: T, after: T];
/** `undefined` pairs with nothing. */
type Key = (graph: Graph, item: Item) => string | undefined;

export const stem = (address: string) => address.replace(/(?<![^.])\d+(?![^.])/g, "#");

const named = (graph: Graph, call: Item) => `${graph.name(~call)} ${graph.sortOf(call)}`;

const rowOf = (graph: Graph, call: Item) => `${stem(graph.name(~call))} ${graph.sortOf(call)}`;

/** All that a call does, whatever its position in its row. */
function contents(graph: Graph, call: Item): string {
  const ops = graph.span(call).map(graph.op);
  const args = ops.flatMap(({ args = [] }) =>
    args.map(({ text, param }) => text ?? graph.document.params[param ?? -1]?.shape),
  );
  return JSON.stringify([rowOf(graph, call), ops.map(({ func }) => func), args]);
}

const literals = ({ args = [] }: OpRecord, { document }: Graph) =>
  args.map(({ name, text, param }) => [
    name,
    text,
    stem(document.params[param ?? -1]?.address ?? ""),
  ]);

export class Graph extends Records {
  /** The ops and the calls directly inside each call, in the order in which they ran. */
  readonly items: Item[][];
  readonly readers: number[][];

  constructor(readonly snapshot: Snapshot) {
    super(snapshot.document);
    const { ops, calls } = this.document;
    this.items = calls.map(() => []);
    this.readers = ops.map(() => []);
    for (const [index, { parent }] of calls.entries()) this.items[parent ?? -1]?.push(~index);
    for (const { index, call, parents = [] } of ops) {
      this.items[call]?.push(index);
      for (const parent of parents) this.readers[parent]?.push(index);
    }
    const start = (item: Item) => (item < 0 ? this.call(~item).start : item);
    for (const items of this.items) items.sort((a, b) => start(a) - start(b));
  }

  op = (index: number) => this.document.ops[index] as OpRecord;
  call = (index: number) => this.document.calls[index] as CallRecord;
  module = (call: number): ModuleRecord => this.moduleOf(this.call(call));
  /** The function of an op, or the class of a module. */
  sortOf = (item: Item) => (item < 0 ? this.module(~item).type : this.op(item).func);

  span(item: Item): number[] {
    const { start, stop } = item < 0 ? this.call(~item) : { start: item, stop: item + 1 };
    return Array.from({ length: stop - start }, (_, offset) => start + offset);
  }

  /** The address of a call's module, as seen from its caller. */
  name(call: number): string {
    const [{ address }, caller] = [this.module(call), this.module(this.call(call).parent ?? 0)];
    return address.startsWith(`${caller.address}.`)
      ? address.slice(caller.address.length + 1)
      : address;
  }
}

/** Items that have no partner. They were added or removed only if that is `certain`. */
export interface Unpaired {
  side: 0 | 1;
  item: Item;
  certain: boolean;
}

export class Pairs {
  /** For each side, the partners of its items. */
  readonly partners: Both<Map<Item, Item>> = [new Map(), new Map()];
  readonly unpaired: Unpaired[];
  private readonly gaps: Both<Item[]>[] = [];
  /** Items that had a rival, which no looser key may then pair. */
  private readonly contested: Both<Set<Item>> = [new Set(), new Set()];
  private readonly fingerprinted: boolean;

  constructor(readonly graphs: Both<Graph>) {
    this.fingerprinted = graphs.every(({ snapshot }) => snapshot.fingerprints);
    this.join(~0, ~0);
    // The loop also reaches the calls that it pairs.
    for (const [a, b] of this.partners[0]) if (a < 0) this.pairInside(~a, ~b);
    this.unpaired = this.judgeGaps();
  }

  private join(a: Item, b: Item): void {
    this.partners[0].set(a, b);
    this.partners[1].set(b, a);
  }

  private both<T>(make: (graph: Graph, side: 0 | 1) => T): Both<T> {
    return [make(this.graphs[0], 0), make(this.graphs[1], 1)];
  }

  private pairInside(...calls: Both<number>): void {
    const items = this.both((graph, side) => graph.items[calls[side]] ?? []);
    const children = this.both((_, side) => items[side].filter((item) => item < 0));
    const steady = this.steadyRows(children);
    const exact: Key = (graph, call) =>
      (steady(rowOf(graph, call)) ? named : contents)(graph, call);
    this.align(children, [exact]);

    // The passes of a loop over like modules are as uncertain as those modules.
    const looping = children.some((row, side) => row.some((it) => this.contested[side]?.has(it)));
    const key =
      (ofOp?: (op: OpRecord, graph: Graph) => unknown, ofCall?: Key): Key =>
      (graph, item) => {
        if (item < 0) return ofCall?.(graph, item);
        const op = graph.op(item);
        if (looping && op.label.includes(":")) return undefined;
        return JSON.stringify(
          ["input", "output"].includes(op.kind ?? "") ? [op.kind, op.name] : ofOp?.(op, graph),
        );
      };
    const sorts = this.both((graph, side) => `${items[side].map(graph.sortOf)}`);
    const keys = [
      key((op, { snapshot }) =>
        this.fingerprinted ? snapshot.fingerprints?.[op.index] : undefined,
      ),
      key((op, graph) => [op.func, op.result, op.source?.function, literals(op, graph)]),
      key((op) => [op.func, op.result, op.source?.function], rowOf),
      key(
        (op) => (sorts[0] === sorts[1] ? [op.func] : undefined),
        (graph, item) => graph.name(~item),
      ),
    ];
    for (const gap of this.split(items)) this.gaps.push(...this.align(gap, keys));
  }

  /** Tells the rows of like modules in which no position has shifted, so that names can be trusted. */
  private steadyRows(children: Both<Item[]>): (row: string) => boolean {
    const differ = (group: Both<Item[]>) => {
      const [old, now] = this.both((graph, side) => [
        ...new Set(group[side].map((it) => named(graph, it))),
      ]);
      return `${old.sort()}` !== `${now.sort()}`;
    };
    if (!differ(children)) return () => true;
    const twins = [...this.grouped(children, contents)].filter(
      ([old, now]) => old.length === now.length,
    );
    const shifted = [...this.grouped(children, rowOf), ...twins].filter(differ);
    const rows = new Set(
      shifted.flatMap((group) =>
        this.both((graph, side) => group[side].map((it) => rowOf(graph, it))).flat(),
      ),
    );
    return (row) => !rows.has(row);
  }

  /** Tries each key in turn on what the one before left, and returns the gaps that remain. */
  private align(rows: Both<Item[]>, keys: Key[]): Both<Item[]>[] {
    let gaps = [rows];
    for (const key of keys) {
      const waiting = gaps;
      gaps = [];
      // Between new pairs there is less competition, so the same key is tried there again.
      for (const gap of waiting) {
        if (this.pairEqual(gap, key)) for (const inner of this.split(gap)) waiting.push(inner);
        else gaps.push(gap);
      }
      const left = this.both((_, side) => gaps.flatMap((gap) => gap[side]));
      for (const group of this.grouped(left, key)) {
        if (!group[0].length || !group[1].length) continue;
        this.both((_, side) => group[side].map((item) => this.contested[side].add(item)));
      }
    }
    return gaps;
  }

  private grouped(rows: Both<Item[]>, key: Key): Iterable<Both<Item[]>> {
    const groups = new Map<string, Both<Item[]>>();
    this.both((graph, side) => {
      for (const item of rows[side]) {
        const found = this.contested[side].has(item) ? undefined : key(graph, item);
        if (found === undefined) continue;
        if (!groups.has(found)) groups.set(found, [[], []]);
        groups.get(found)?.[side].push(item);
      }
    });
    return groups.values();
  }

  /** Pairs the keys that both rows have equally often, unless the pairs cross each other. */
  private pairEqual(rows: Both<Item[]>, key: Key): boolean {
    const even = [...this.grouped(rows, key)].filter(([old, now]) => old.length === now.length);
    const offered = new Map(even.flatMap(([old, now]) => old.map((a, nth) => [a, now[nth]])));
    const wanted = new Set(offered.values());
    const inOrder = rows[1].filter((b) => wanted.has(b));
    // A pair crosses no other when the same pairs come before it in both rows.
    const [open, crossing] = [new Set<Item | undefined>(), new Set<Item>()];
    for (const [nth, a] of rows[0].filter((item) => offered.has(item)).entries()) {
      for (const b of [offered.get(a), inOrder[nth]]) if (!open.delete(b)) open.add(b);
      if (open.size || offered.get(a) !== inOrder[nth]) crossing.add(a);
    }
    const sure = even.flatMap(([old]) => (old.some((a) => crossing.has(a)) ? [] : old));
    for (const a of sure) this.join(a, offered.get(a) as Item);
    return sure.length > 0;
  }

  /** The stretches of unpaired items that face each other, between the pairs. */
  private split(rows: Both<Item[]>): Both<Item[]>[] {
    const gaps: Both<Item[]>[] = [];
    this.both((_, side) => {
      let nth = 0;
      for (const item of rows[side]) {
        gaps[nth] ??= [[], []];
        if (this.partners[side].has(item)) nth += 1;
        else gaps[nth]?.[side].push(item);
      }
    });
    return gaps.filter((gap) => gap[0].length || gap[1].length);
  }

  private judgeGaps(): Unpaired[] {
    const [before, after] = this.graphs;
    // Whatever is left over anywhere may have moved, or been renamed.
    const sortsIn = (graph: Graph, item: Item) => [item, ...graph.span(item)].map(graph.sortOf);
    const left = this.both(
      (graph, side) =>
        new Set(this.gaps.flatMap((gap) => gap[side].flatMap((it) => sortsIn(graph, it)))),
    );
    const whole = this.graphs.every(({ document }) => document.outcome === "complete");
    const alone = (side: 0 | 1, item: Item) =>
      whole && !sortsIn(this.graphs[side], item).some((sort) => left[1 - side]?.has(sort));
    // What a module of another class does in place of the old one is neither added nor removed.
    const inNewClass = (side: 0 | 1, item: Item) => {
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
      return this.both((_, side) =>
        gap[side].map((item) => ({
          side,
          item,
          certain: !gap[1 - side]?.length && alone(side, item) && !inNewClass(side, item),
        })),
      ).flat();
    });
  }
}
