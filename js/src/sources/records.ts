/** Keys, places and details over a document in a file: what graph/places.py does in a kernel. */

import type { Details, Place } from "../generated/graph/schema";
import type { CallRecord, Document, ModuleRecord, OpRecord } from "../generated/records/schema";

const MAX_LISTED = 64;
const MAX_MESSAGE = 2000;

export class Records {
  private readonly callCounts = new Map<number, number>();

  constructor(readonly document: Document) {
    for (const { module } of document.calls) {
      this.callCounts.set(module, (this.callCounts.get(module) ?? 0) + 1);
    }
  }

  moduleOf(call: CallRecord): ModuleRecord {
    return at(this.document.modules, call.module);
  }

  place(kind: Place["kind"], index: number): Place {
    const { ops, calls, params } = this.document;
    if (kind === "op") {
      return { kind, index, key: at(ops, index).label, start: index, stop: index + 1 };
    }
    if (kind === "param") {
      const [user] = this.usersOf(index);
      const key = at(params, index).address;
      return { kind, index, key, start: user ?? 0, stop: user === undefined ? 0 : user + 1 };
    }
    const call = at(calls, index);
    const pass = this.callCounts.get(call.module) === 1 ? "" : `:${call.number}`;
    const key = this.moduleOf(call).address + pass;
    return { kind, index, key, start: call.start, stop: call.stop };
  }

  find(key: string): Place | null {
    const { ops, calls, params } = this.document;
    const op = ops.findIndex(({ label }) => label === key || label === `${key}:1`);
    if (op >= 0) return this.place("op", op);
    const call = calls.findIndex((call) => {
      const { address } = this.moduleOf(call);
      return key === address || key === `${address}:${call.number}`;
    });
    if (call >= 0) return this.place("call", call);
    const param = params.findIndex((each) => each.address === key || each.aliases?.includes(key));
    return param >= 0 ? this.place("param", param) : null;
  }

  details(kind: Place["kind"], index: number): Details {
    const { ops, calls, params } = this.document;
    const details: Details = { place: this.place(kind, index) };
    let mentioned: (number | null | undefined)[] = [];
    let read: typeof mentioned = [];
    let related: number[];
    if (kind === "op") {
      const op = at(ops, index);
      const args = (op.args ?? []).slice(0, MAX_LISTED);
      details.op = { ...op, args };
      details.module = this.moduleOf(at(calls, op.call));
      details.module_key = this.place("call", op.call).key;
      related = this.where((other) => other.parents?.includes(index));
      mentioned = args.flatMap((arg) => [arg.op, ...(arg.writes ?? []).map(({ op }) => op)]);
      mentioned.push(...(op.nonfinite?.origins ?? []).slice(0, MAX_LISTED));
      details.operands = table(
        args.map((arg) => arg.op),
        (operand): [number[] | null, string, string] => {
          const { shape = null, dtype = "", device = "cpu" } = at(ops, operand);
          return [shape, dtype, device];
        },
      );
      const { failure } = this.document;
      if (failure?.op === index) {
        details.failure = `${failure.type}: ${failure.message.slice(0, MAX_MESSAGE)}`;
      }
      read = (op.args ?? []).map((arg) => arg.param);
    } else if (kind === "call") {
      details.call = at(calls, index);
      details.module = this.moduleOf(details.call);
      details.module_key = details.place.key;
      related = details.call.outputs ?? [];
      read = details.module.params ?? [];
    } else {
      details.param = at(params, index);
      related = this.usersOf(index);
    }
    details.related = related.slice(0, MAX_LISTED);
    details.omitted = related.slice(MAX_LISTED).length + read.slice(MAX_LISTED).length;
    details.labels = table([...mentioned, ...details.related], (op) => at(ops, op).label);
    details.params = table(read.slice(0, MAX_LISTED), (param) => at(params, param));
    return details;
  }

  where(test: (op: OpRecord) => unknown): number[] {
    return this.document.ops.filter(test).map((op) => op.index);
  }

  private usersOf(param: number): number[] {
    return this.where((op) => op.args?.some((arg) => arg.param === param));
  }
}

function at<T>(records: T[], index: number): T {
  const record = records[index];
  if (record === undefined) throw new Error(`There is no record ${index}.`);
  return record;
}

function table<T>(indexes: (number | null | undefined)[], value: (index: number) => T) {
  const known = indexes.filter((index) => index != null);
  return Object.fromEntries(known.map((index) => [index, value(index)]));
}
