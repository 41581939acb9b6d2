/**
 * Describes what a note is about without labels, which shift whenever an op is inserted.
 *
 * Descriptions are stored with the notes, so analysis/matching/targets.py must word them alike.
 */

import { counted } from "../app/format";
import type { Anchor } from "../generated/records/notes";
import type { Arg } from "../generated/records/schema";
import { type Graph, groupBy, type Item, stem } from "./graph";

export type Kind = Anchor["kind"];
/** The position of an op, a call or a parameter; for an edge, those of its reader and its source. */
export type Target = number[];

// An anchor keeps this many lines about its original target, and as many about what changed.
export const MAX_LINES = 12;
const MORE = "and more, which is not listed";

const tally = (words: string[]) =>
  new Map([...groupBy(words, String)].map(([word, { length }]) => [word, length]));

/** Adler-32. */
export function checksum(context: string[]): number {
  let [low, high] = [1, 0];
  for (const byte of new TextEncoder().encode(context.join("\n"))) {
    low = (low + byte) % 65521;
    high = (high + low) % 65521;
  }
  return high * 65536 + low;
}

/** The lines that went or came, added to the `earlier` ones. What was changed back drops out. */
export function changesBetween(was: string[], now: string[], earlier: string[] = []): string[] {
  const sides = Object.entries({ "was: ": was, "now: ": now }).map(([word, lines]) => {
    const own = earlier.filter((line) => line.startsWith(word));
    return { word, counts: tally([...lines, ...own.map((line) => line.slice(word.length))]) };
  });
  const lists = sides.map(({ word, counts }, side) =>
    [...counts].flatMap(([line, count]) =>
      Array<string>(Math.max(0, count - (sides[1 - side]?.counts.get(line) ?? 0))).fill(
        word + line,
      ),
    ),
  );
  const more = earlier.includes(MORE) || lists.some(({ length }) => length > MAX_LINES / 2);
  return [...lists.flatMap((lines) => lines.slice(0, MAX_LINES / 2)), ...(more ? [MORE] : [])];
}

export const keyOf = (graph: Graph, kind: Kind, index: number) =>
  kind === "param"
    ? (graph.document.params[index]?.address ?? "")
    : graph.place(kind === "call" ? kind : "op", index).key;

export function opsOf(graph: Graph, kind: Kind, index: number): number[] {
  if (kind === "param") return graph.users[index] ?? [];
  return graph.span(kind === "call" ? ~index : index);
}

/**
 * Words that fit one target of a graph, and that can fit only the same one in another graph.
 *
 * A name is such a word. A place in an order is one only together with a checksum of that order.
 */
export class Descriptions {
  private readonly items = new Map<Item, string[]>([[~0, ["the model"]]]);

  constructor(private readonly graph: Graph) {
    for (const [call, items] of graph.items.entries()) {
      const [path] = this.words(~call);
      for (const [at, steps] of this.steps(items).entries()) {
        this.items.set(
          items[at] as Item,
          steps.map((step) => `${path} > ${step}`),
        );
      }
    }
  }

  private words = (item: Item) => this.items.get(item) ?? [];

  private steps(items: Item[]): string[][] {
    const { graph } = this;
    const nameOf = (item: Item) =>
      item < 0 ? graph.name(~item) : graph.op(item).name || graph.op(item).func;
    const names = items.map(nameOf);
    const places = new Map<unknown, number>(items.map((item, at) => [item, at]));
    const args = (op: number) => (op < 0 ? [] : (graph.op(op).args ?? []));
    const lines = items.flatMap((item) => [
      nameOf(item),
      ...args(item).map(({ text, op }) => text || `${places.get(op) ?? ""}`),
    ]);
    const contained = items.filter(graph.isInContainer).flatMap((item) => {
      const read = graph
        .span(item)
        .flatMap(args)
        .flatMap(({ param }) => graph.document.params[param ?? -1] ?? []);
      return [
        nameOf(item),
        graph.sortOf(item),
        ...read.map(({ shape }) => `[${shape.join(", ")}]`),
      ];
    });
    const [order, row, counts] = [
      checksum(lines.concat(contained)),
      checksum(contained),
      tally(names),
    ];
    const neighbour = (at: number) => stem(names[at] ?? "nothing");
    return items.map((item, at) => {
      const name = nameOf(item);
      if (counts.get(name) !== 1) return [`${name}, part ${at + 1} in the order ${order}`];
      if (item >= 0)
        return [`${name} after ${neighbour(at - 1)}`, `${name} before ${neighbour(at + 1)}`];
      return [stem(name) === name ? name : `${name} in the row ${row}`];
    });
  }

  of(kind: Kind, [index = 0, from = 0]: Target): string[] {
    if (kind === "edge")
      return this.words(from).flatMap((a) => this.words(index).map((b) => `${a} → ${b}`));
    if (kind !== "param") return this.words(kind === "call" ? ~index : index);
    const address = keyOf(this.graph, kind, index);
    if (stem(address) === address) return [address];
    const readers = opsOf(this.graph, kind, index).slice(0, 1);
    return readers.flatMap(this.words).map((words) => `${address} for ${words}`);
  }

  /** The targets that any of these words fit. */
  fitting(kind: Kind, words: string[]): Target[] {
    const { document } = this.graph;
    const targets =
      kind === "edge"
        ? document.ops.flatMap(({ index, parents = [] }) => parents.map((from) => [index, from]))
        : document[`${kind}s`].map((_, index) => [index]);
    return targets.filter((target) => this.of(kind, target).some((it) => words.includes(it)));
  }
}

/** What a target is and what surrounds it, in lines that people can read. */
export function contextOf(graph: Graph, kind: Kind, [index = 0, from = 0]: Target): string[] {
  const tensor = (record?: { dtype?: string; shape?: number[] | null }) =>
    `${record?.dtype ?? ""}[${record?.shape?.join(", ") ?? ""}]`;
  const place = (index: number) => {
    const { name, func, call } = graph.op(index);
    const { address } = graph.module(call);
    return (name || func) + (address && ` in ${address}`);
  };
  const value = (op: number) => `${place(op)}: ${tensor(graph.op(op))}`;
  const parameter = (at: number) =>
    `${keyOf(graph, "param", at)}: ${tensor(graph.document.params[at])}`;
  const argument = ({ op, param, text }: Arg) =>
    param != null ? parameter(param) : op != null ? value(op) : text;
  const args = (op: number) => graph.op(op).args ?? [];
  const surroundings = (op: number) => [
    value(op) + (graph.op(op).mutates == null ? "" : " (in place)"),
    ...args(op).map((arg) => `argument ${arg.name} is ${argument(arg)}`),
    ...(graph.readers[op] ?? []).map((reader) => `feeds ${place(reader)}`),
  ];
  if (kind === "edge") {
    const names = args(index)
      .filter(({ op }) => op === from)
      .map(({ name }) => `as argument ${name}`);
    return [`from ${value(from)}`, `to ${value(index)}`, ...names];
  }
  const ops = opsOf(graph, kind, index);
  if (kind === "param") return [parameter(index), ...ops.map((op) => `read by ${place(op)}`)];
  if (kind === "op") return surroundings(index);
  const { type, address } = graph.module(index);
  const used = new Set(ops.flatMap((op) => args(op).flatMap(({ param }) => param ?? [])));
  const cells = (at: number) => graph.document.params[at]?.shape.reduce((a, b) => a * b, 1) ?? 0;
  const size = [...used].reduce((sum, at) => sum + cells(at), 0);
  const funcs = [...tally(ops.map(graph.sortOf))].map(([func, count]) => `${func} ×${count}`);
  return [
    `${type} at ${address}, reading ${counted(size, "weight")}`,
    `runs ${funcs.join(", ")}`,
    ...ops.flatMap(surroundings),
  ];
}
