/**
 * Pairs those items of two calls that nothing else competes for. Notes follow only such pairs.
 *
 * These are the rules of analysis/matching/certain.py, which explains them, without the weights and
 * the source text that a snapshot lacks.
 */

import { type Both, both, type Graph, groupBy, grouped, type Item, type Side, stem } from "./graph";

// An item has this many keys, from strict to loose.
const LEVELS = 3;
const LONG_STRETCH = 3;

type Pair = Both<Item>;
export type Gap = Both<Item[]>;

const text = JSON.stringify;
const zip = ([old, now]: Gap) => old.slice(0, now.length).map((a, nth) => [a, now[nth]] as Pair);
const isFacing = (group: Gap) => group.every((items) => items.length);
const isSingle = (group: Gap) => group.every((items) => items.length === 1);

/** The items of one call, and what can be said of each without looking at the other snapshot. */
class Row {
  readonly keys = new Map<Item, string[]>();
  private readonly timesCalled = new Map<string, number>();

  constructor(
    readonly graph: Graph,
    readonly call: number,
    readonly items: Item[],
    private readonly steady: boolean,
  ) {
    for (const item of items) {
      const name = item < 0 && graph.name(~item);
      if (name) this.timesCalled.set(name, (this.timesCalled.get(name) ?? 0) + 1);
      this.keys.set(
        item,
        this.keysOf(item).map((key) => text(key)),
      );
    }
  }

  key = (item: Item, level = 0) => this.keys.get(item)?.[level];

  /** The name of a module, unless that is a position which may have shifted. */
  token = (item: Item) =>
    item < 0 && (this.steady || !this.graph.isInContainer(item))
      ? this.graph.name(~item)
      : undefined;

  private keysOf(item: Item): unknown[] {
    const { graph } = this;
    if (item < 0) {
      const sort = this.token(item) ?? [stem(graph.name(~item)), graph.sortOf(item)];
      return [[sort, graph.contents(~item)], sort, sort];
    }
    const { kind, name, func, result, source, args = [] } = graph.op(item);
    if (kind === "input" || kind === "output") return [[kind, name], [kind, name], [kind]];
    const details = [args.map(({ name, text }) => [name, text]), this.parameters(item).map(stem)];
    const sort = [func, result ?? 0];
    return [[sort, source?.function, details], [sort, source?.function], sort];
  }

  /** What an op's module calls the parameters that it reads. */
  private parameters(item: Item): string[] {
    const inside = `${this.graph.module(this.call).address}.`;
    return (item < 0 ? [] : (this.graph.op(item).args ?? [])).flatMap(({ param }) => {
      const { kind, address = "" } = this.graph.document.params[param ?? -1] ?? {};
      if (!kind || kind === "constant") return [];
      return address.startsWith(inside) ? address.slice(inside.length) : address;
    });
  }

  line(item: Item): string | undefined {
    const { graph } = this;
    const source = graph.start(item) < graph.stop(item) && graph.op(graph.start(item)).source;
    return source ? `${source.file}:${source.line}` : undefined;
  }

  /** For what a loop over a container does once in each pass, the module of that pass. */
  loopOwners(): Map<Item, Item> {
    const { graph, items } = this;
    const groups = (key: (item: Item) => unknown) =>
      grouped([[...items.keys()], []], (_, at) => key(items[at] as Item)).map(([own]) => own);
    const rows = groups((it) => (graph.isInContainer(it) ? stem(graph.name(~it)) : undefined));
    const passes = groups((it) =>
      graph.isInContainer(it) ? undefined : this.line(it)?.concat(this.key(it) ?? ""),
    );
    const owners = new Map<Item, Item>();
    for (const row of rows.filter(({ length }) => length > 1)) {
      for (const own of passes.filter(({ length }) => length === row.length)) {
        const turns = zip([own, row]);
        if (turns.every((turn, nth) => Math.max(...(turns[nth - 1] ?? [])) < Math.min(...turn))) {
          for (const [at, owner] of turns) owners.set(items[at] as Item, items[owner] as Item);
        }
      }
    }
    return owners;
  }

  /** For the items that are known by more than their order, by what. */
  identities(): Map<Item, unknown> {
    const { graph, items } = this;
    const once = items.filter((item) => this.timesCalled.get(this.token(item) ?? "") === 1);
    const found = new Map(once.map((item) => [item, this.key(item, LEVELS - 1)]));
    // An op inside one of torch's own modules has the line that calls the module as its source.
    const onLine = groupBy(
      once.filter((item) => this.line(item) && !graph.isInContainer(item)),
      (item) => this.line(item),
    );
    for (const item of items) {
      if (found.has(item) || graph.isInContainer(item)) continue;
      const beside = (onLine.get(this.line(item)) ?? []).map(
        (mate) => `${this.token(mate)} ${graph.start(mate) < graph.start(item)}`,
      );
      const isEnd = item >= 0 && ["input", "output"].includes(graph.op(item).kind ?? "");
      if (isEnd) found.set(item, this.key(item));
      else if (beside.length || this.parameters(item).some((name) => stem(name) === name)) {
        found.set(item, text([this.key(item), beside.sort()]));
      }
    }
    return found;
  }

  /** For each item, a number for all that this call computes on the way to it. */
  lineage(numbers: Map<string, number>): Map<Item, number> {
    const { graph } = this;
    const found = new Map<Item, number>();
    const ofOp = new Map(graph.call(this.call).inputs?.map((op, nth) => [op, ~nth]));
    for (const item of this.items) {
      const operands = (item < 0 ? graph.call(~item).inputs : graph.op(item).parents) ?? [];
      const key = text([this.key(item), operands.map((op) => ofOp.get(op))]);
      const number = numbers.get(key) ?? numbers.size;
      numbers.set(key, number);
      found.set(item, number);
      for (const op of graph.span(item)) ofOp.set(op, number);
    }
    return found;
  }
}

/** Whether the containers hold the same classes, and no module does what another one did. */
function isSteady(graphs: Both<Graph>, items: Gap): boolean {
  const calls = both(
    (side) =>
      new Map(
        items[side].filter(graphs[side].isInContainer).map((it) => [graphs[side].name(~it), ~it]),
      ),
  );
  const [old, now] = both((side) => {
    const held = new Set([...calls[side].values()].map(graphs[side].container));
    return text([...held].map((modules) => `${modules.toSorted()}`).sort());
  });
  if (old !== now) return false;
  const changed = [...calls[0].keys()]
    .filter((name) => calls[1].has(name))
    .map((name) => both((side) => graphs[side].contents(calls[side].get(name) ?? 0)))
    .filter(([was, is]) => was !== is);
  const gone = new Set(changed.map(([was]) => was));
  return !changed.some(([, is]) => gone.has(is));
}

export class CertainPairs {
  readonly partners: Both<Map<Item, Item>> = [new Map(), new Map()];
  readonly rows: Both<Row>;
  readonly items: Gap;

  constructor(graphs: Both<Graph>, calls: Both<number>) {
    const items = both((side) => graphs[side].items[calls[side]] ?? []);
    const steady = isSteady(graphs, items);
    this.items = items;
    this.rows = both((side) => new Row(graphs[side], calls[side], items[side], steady));
    // What a loop does in each pass says nothing of which it is, and goes with its module.
    const owners = both((side) => this.rows[side].loopOwners());
    const passes = grouped(
      both((side) => [...owners[side].keys()]),
      this.key(0),
    ).filter(isFacing);
    const free = both((side) => {
      const bound = new Set(passes.flatMap((group) => group[side]));
      return items[side].filter((item) => !bound.has(item));
    });
    const identities = both((side) => this.rows[side].identities());
    this.joinSingles(free, (side, item) => identities[side].get(item));
    this.pairBranches(free);
    // Python has two more keys, which without weights and text repeat these.
    for (const level of [0, 0, 1, 1, 2]) this.pairInOrder(free, level);
    for (const gap of this.gaps(free)) this.pairPasses(gap);
    for (const group of passes) {
      this.joinSingles(group, (side, item) => {
        const owner = owners[side].get(item) as Item;
        return side ? this.partners[1].get(owner) : owner;
      });
    }
  }

  join = ([a, b]: Pair): void => {
    this.partners[0].set(a, b);
    this.partners[1].set(b, a);
  };

  private joinSingles(items: Gap, key: (side: Side, item: Item) => unknown): void {
    grouped(items, key).filter(isSingle).flatMap(zip).forEach(this.join);
  }

  private key = (level: number) => (side: Side, item: Item) =>
    this.partners[side].has(item) ? undefined : this.rows[side].key(item, level);

  /** Like items that all compute what they did are told by that, in whatever order. */
  private pairBranches(items: Gap): void {
    const numbers = new Map<string, number>();
    const lineages = both((side) => this.rows[side].lineage(numbers));
    for (const group of grouped(items, this.key(0))) {
      const same = grouped(group, (side, item) => lineages[side].get(item));
      if (!group[0].some(this.rows[0].graph.isInContainer) && same.every(isSingle)) {
        same.flatMap(zip).forEach(this.join);
      }
    }
  }

  private pairInOrder(items: Gap, level: number): void {
    const keysOf = (side: Side, item: Item) =>
      this.rows[side].keys.get(item)?.slice(0, level) ?? [];
    const left = both((side) => {
      const unpaired = items[side].filter((item) => !this.partners[side].has(item));
      return new Set(unpaired.flatMap((item) => keysOf(side, item)));
    });
    // Whether each of them is more like some other item than like its partner.
    const exchanged = ([a, b]: Pair) =>
      keysOf(0, a).some((old, at) => {
        const now = keysOf(1, b)[at] ?? "";
        return old !== now && left[1].has(old) && left[0].has(now);
      });
    const todo = [items];
    // Between new pairs there is less competition, so the same key is tried there again.
    for (const gap of todo) {
      const pairs = this.evenGroups(gap, level).filter((group) => !group.some(exchanged));
      pairs.flat().forEach(this.join);
      if (pairs.length || gap === items) for (const inner of this.gaps(gap)) todo.push(inner);
    }
  }

  /** The like items that both sides have equally often, and of which none has passed another item. */
  private evenGroups(gap: Gap, level: number): Pair[][] {
    const groups = grouped(gap, this.key(level))
      .filter(([old, now]) => old.length === now.length)
      .map(zip);
    const offered = new Map(groups.filter(({ length }) => length === 1).flat());
    for (const a of gap[0]) {
      const b = this.partners[0].get(a);
      if (b !== undefined) offered.set(a, b);
    }
    const together = new Set(level ? [] : this.keptTogether(gap, offered));
    for (const [a, b] of groups.flat()) offered.set(a, b);
    // A pair crosses no other when the same pairs come before it in both rows.
    const wanted = new Set(offered.values());
    const ranks = new Map(gap[1].filter((b) => wanted.has(b)).map((b, rank) => [b, rank]));
    let highest = -1;
    const crossing = new Set(
      gap[0]
        .filter((a) => offered.has(a))
        .filter((a, rank) => {
          const other = ranks.get(offered.get(a) as Item) ?? 0;
          highest = Math.max(highest, other);
          return (other !== rank || highest !== rank) && !together.has(a);
        }),
    );
    return groups.filter((group) => !group.some(([a]) => crossing.has(a)));
  }

  /** The items that may cross others: their stretch is long, or has a sure pair. */
  private keptTogether(gap: Gap, offered: Map<Item, Item>): Item[] {
    const places = new Map<unknown, number>(gap[1].map((b, at) => [b, at]));
    const stretches: Item[][] = [];
    let last: number | undefined;
    for (const a of gap[0]) {
      const place = places.get(offered.get(a));
      if (place !== undefined && place - 1 === last) stretches.at(-1)?.push(a);
      else if (place !== undefined) stretches.push([a]);
      last = place;
    }
    return stretches
      .filter((own) => own.length >= LONG_STRETCH || own.some((a) => this.partners[0].has(a)))
      .flat();
  }

  /** The stretches of unpaired items, each with what lies between the same two pairs opposite. */
  stretches(items: Gap): Gap[] {
    const bounds = both((side) => {
      const found = new Map<Item, string>();
      let [last, stretch]: [unknown, Item[]] = [null, []];
      for (const item of [...items[side], Number.NaN]) {
        if (!Number.isNaN(item) && !this.partners[side].has(item)) stretch.push(item);
        else {
          const bound = side ? (this.partners[1].get(item) ?? item) : item;
          for (const each of stretch) found.set(each, `${last} ${bound}`);
          [last, stretch] = [bound, []];
        }
      }
      return found;
    });
    return grouped(items, (side, item) => bounds[side].get(item));
  }

  private gaps = (items: Gap) => this.stretches(items).filter(isFacing);

  /** A loop that runs more or fewer times begins with the same passes. */
  private pairPasses(gap: Gap): void {
    const isLoop = both((side) => {
      const row = this.rows[side];
      const lines = new Map(gap[side].map((item) => [row.key(item), row.line(item)]));
      return gap[side].every(
        (item) => !row.graph.isInContainer(item) && lines.get(row.key(item)) === row.line(item),
      );
    });
    const alike = zip(gap).every(([a, b]) => this.rows[0].key(a) === this.rows[1].key(b));
    if (isLoop.every(Boolean) && alike) zip(gap).forEach(this.join);
  }
}
