/** Search and cones over a document in a file: what graph/search.py does in a kernel. */

import type { Matches, Place } from "../generated/graph/schema";
import type { OpRecord } from "../generated/records/schema";
import type { Records } from "./records";

type Test = (op: OpRecord) => unknown;

const STATES = new Map<string, Test>([
  ["nonfinite", (op) => op.nonfinite],
  ["nan", (op) => op.nonfinite?.nan],
  ["inf", (op) => op.nonfinite?.posinf || op.nonfinite?.neginf],
  ["inplace", (op) => op.mutates != null],
]);

export function search(records: Records, query: string, position: number): Matches {
  const words = query.toLowerCase().replace(/,\s+/g, ",").match(/\S+/g);
  if (!words) return { total: 0, place: null };
  const tests = words.map((word) => testFor(records, word));
  const calls = records.document.calls.flatMap((call, index) => {
    const { address, type } = records.moduleOf(call);
    const text = `${address} ${type}`.toLowerCase();
    const matches = call.module > 0 && words.every((word) => text.includes(word));
    return matches ? [records.place("call", index)] : [];
  });
  const wrapped = new Set(calls.filter((at) => at.stop - at.start === 1).map((at) => at.start));
  const ops = records.where((op) => !wrapped.has(op.index) && tests.every((test) => test(op)));
  const inexact = (at: Place) => Number(!(words as string[]).includes(at.key.toLowerCase()));
  const places = [...ops.map((index) => records.place("op", index)), ...calls].sort(
    (a, b) => inexact(a) - inexact(b) || a.start - b.start || b.stop - a.stop || a.index - b.index,
  );
  return { total: places.length, place: places.at(position % places.length) ?? null };
}

function testFor(records: Records, word: string): Test {
  const [, field, value = ""] = /^(func|module|dtype|shape|is):(.*)$/.exec(word) ?? [];
  if (!field) return (op) => `${op.label} ${op.name ?? ""}`.toLowerCase().includes(word);
  if (field === "func") return (op) => op.func.toLowerCase() === value;
  if (field === "dtype") return (op) => (op.dtype ?? "").startsWith(value.replace(/^torch\./, ""));
  if (field === "shape") {
    const sizes = value.match(/\d+|\*/g) ?? [];
    return ({ shape }) =>
      shape?.length === sizes.length &&
      sizes.every((size, axis) => size === "*" || size === String(shape[axis]));
  }
  if (field === "module") {
    const inside: boolean[] = [];
    for (const call of records.document.calls) {
      const { address, type } = records.moduleOf(call);
      const named = `.${address.toLowerCase()}.`.includes(`.${value}.`);
      inside.push(named || value === type.toLowerCase() || !!inside[call.parent ?? -1]);
    }
    return (op) => inside[op.call];
  }
  const state = STATES.get(value.replaceAll("-", ""));
  if (!state) throw new Error(`is: takes one of ${[...STATES.keys()].join(", ")}`);
  return state;
}

/** One bit for each op: whether it is in the range or feeds it (or is fed by it). */
export function cone(ops: OpRecord[], start: number, stop: number, upstream: boolean): DataView {
  const inside = ops.map(({ index }) => start <= index && index < stop);
  for (const { index, parents = [] } of upstream ? ops.toReversed() : ops) {
    if (!upstream) inside[index] ||= parents.some((parent) => inside[parent]);
    else if (inside[index]) for (const parent of parents) inside[parent] = true;
  }
  const bits = new DataView(new ArrayBuffer(Math.ceil(ops.length / 8)));
  inside.forEach((on, index) => {
    bits.setUint8(index >> 3, bits.getUint8(index >> 3) | (Number(on) << (index & 7)));
  });
  return bits;
}
