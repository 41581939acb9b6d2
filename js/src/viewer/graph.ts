/** One snapshot as the matcher sees it: what each module call holds. */

import type { Snapshot } from "../generated/export/snapshots";
import type { CallRecord, ModuleRecord, OpRecord } from "../generated/records/schema";
import { Records } from "../sources/records";

/** An op's position, or `~position` of a module call. */
export type Item = number;
export type Side = 0 | 1;
export type Both<T> = [before: T, after: T];

export const both = <T>(make: (side: Side) => T): Both<T> => [make(0), make(1)];

/** An address without its positions in containers, which an inserted layer shifts. */
export const stem = (address: string) => address.replace(/(?<![^.])\d+(?![^.])/g, "#");

export function groupBy<T, K>(items: T[], key: (item: T) => K): Map<K, T[]> {
  const groups = new Map<K, T[]>();
  for (const item of items) {
    const found = key(item);
    if (!groups.get(found)?.push(item)) groups.set(found, [item]);
  }
  return groups;
}

/** The items of both sides that share a key, without those that have none. */
export function grouped<T>(rows: Both<T[]>, key: (side: Side, item: T) => unknown): Both<T[]>[] {
  const groups = new Map<unknown, Both<T[]>>();
  both((side) => {
    for (const item of rows[side]) {
      const found = key(side, item);
      if (found === undefined) continue;
      if (!groups.has(found)) groups.set(found, [[], []]);
      groups.get(found)?.[side].push(item);
    }
  });
  return [...groups.values()];
}

/** An address, cut before its last position. */
const containerOf = (address: string) => /^(.*\.|)(\d+)(\..*)?$/.exec(address) ?? [];

export class Graph extends Records {
  /** The ops and the calls directly inside each call, in the order in which they ran. */
  readonly items: Item[][];
  /** The ops that read each op, and each parameter. */
  readonly readers: number[][];
  readonly users: number[][];
  private readonly containers = new Map<unknown, string[]>();

  constructor(readonly snapshot: Snapshot) {
    super(snapshot.document);
    const { ops, calls, modules, params } = this.document;
    this.items = calls.map(() => []);
    this.readers = ops.map(() => []);
    this.users = params.map(() => []);
    for (const [index, { parent }] of calls.entries()) this.items[parent ?? -1]?.push(~index);
    for (const { index, call, parents = [], args = [] } of ops) {
      this.items[call]?.push(index);
      for (const parent of parents) this.readers[parent]?.push(index);
      for (const param of new Set(args.map((arg) => arg.param)))
        this.users[param ?? -1]?.push(index);
    }
    for (const items of this.items) items.sort((a, b) => this.start(a) - this.start(b));
    for (const { address, aliases = [], type } of modules) {
      for (const [, container, position, rest] of [address, ...aliases].map(containerOf)) {
        if (!this.containers.has(container)) this.containers.set(container, []);
        if (position && !rest) this.containers.get(container)?.push(`${position} ${type}`);
      }
    }
  }

  op = (index: number) => this.document.ops[index] as OpRecord;
  call = (index: number) => this.document.calls[index] as CallRecord;
  module = (call: number): ModuleRecord => this.moduleOf(this.call(call));
  /** The function of an op, or the class of a module. */
  sortOf = (item: Item) => (item < 0 ? this.module(~item).type : this.op(item).func);
  start = (item: Item) => (item < 0 ? this.call(~item).start : item);
  stop = (item: Item) => (item < 0 ? this.call(~item).stop : item + 1);

  span(item: Item): number[] {
    const start = this.start(item);
    return Array.from({ length: this.stop(item) - start }, (_, offset) => start + offset);
  }

  /** The address of a call's module, as seen from its caller. */
  name(call: number): string {
    const [{ address, type }, caller] = [
      this.module(call),
      this.module(this.call(call).parent ?? 0),
    ];
    // One that is no part of the model has its class for an address, numbered as they first ran.
    const reads = (op: number) => this.op(op).args?.some(({ param }) => param != null);
    if (address.replace(/^.*\.|_\d+$/g, "") === type && !this.span(~call).some(reads)) return type;
    return address.startsWith(`${caller.address}.`)
      ? address.slice(caller.address.length + 1)
      : address;
  }

  isInContainer = (item: Item) => item < 0 && stem(this.name(~item)) !== this.name(~item);

  /** The classes beside a call's module, also of those that never ran. */
  container = (call: number) =>
    this.containers.get(containerOf(this.module(call).address)[1]) ?? [];

  /** All that a call does, whatever its position in its row. */
  contents(call: number): string {
    const ops = this.span(~call).map(this.op);
    const args = ops.flatMap(({ args = [] }) =>
      args.map(({ text, param }) => text ?? this.document.params[param ?? -1]?.shape),
    );
    return JSON.stringify([this.module(call).type, ops.map(({ func }) => func), args]);
  }
}
