/** Search and cones over a document in a file: what graph/search.py does in a kernel. */

import type { Matches, Place } from "../generated/graph/schema";
import type { ModuleRecord, OpRecord, ParamRecord } from "../generated/records/schema";
import type { Records } from "./records";

const TENSOR_FIELD = /^(func|dtype|shape|is):(.*)$/;
// What a card or the inspector copies, such as `log.params['fc.weight']` or `log['relu_1_2'].out`.
const EXPRESSION = /^\s*[\p{L}\p{N}_.…]*\[(['"])(.*?)\1\]/u;
// The variable in front of an address that was copied from code.
const VARIABLE = /^\s*(self|model|net)(\.|(?=\[))/;
const STATES = ["nonfinite", "nan", "inf", "inplace"];

/** What the tensor fields ask of an op or a parameter. */
interface Facts {
  record: OpRecord | ParamRecord;
  /** For a parameter, the functions that read it. */
  funcs: string[];
  states: unknown[];
}

/** An address as Python code or a selector writes it: `h[3].mlp`, `heads['a']` or `h.*.mlp`. */
const patternOf = (word: string) =>
  word
    .replace(/\[['"]?([\w*-]+)['"]?\]/g, ".$1")
    .replace(/^\./, "")
    .replace(/[^\w*]/g, "\\$&")
    .replaceAll("*", "[^. ]*");

/** A plain word may be any part of a text. One with `*` or `[` is the end of an address. */
const has = (text: string, word: string) =>
  text.includes(word) ||
  (/[*[]/.test(word) && RegExp(`(?<![^. ])${patternOf(word)}(?![^ ])`).test(text));

class Query {
  readonly tests: ((facts: Facts) => boolean)[];
  /** The terms that a module can meet on behalf of all that is in it. */
  readonly places: string[];
  readonly words: string[];

  constructor(text: string) {
    const terms: string[] = text.toLowerCase().replace(/,\s+/g, ",").match(/\S+/g) ?? [];
    this.tests = terms.filter((term) => TENSOR_FIELD.test(term)).map(testFor);
    this.places = terms.filter((term) => !TENSOR_FIELD.test(term));
    this.words = this.places.filter((term) => !term.startsWith("module:"));
  }

  wordsIn(text: string): string[] {
    return this.words.filter((word) => has(text.toLowerCase(), word));
  }

  metBy({ address, type }: ModuleRecord): string[] {
    const inside = this.places.filter((term) => {
      const name = /^module:(.*)/.exec(term)?.[1];
      if (name === undefined) return false;
      const named = RegExp(`(?<![^.])${patternOf(name)}(?![^.])`).test(address.toLowerCase());
      return named || name === type.toLowerCase();
    });
    return [...inside, ...this.wordsIn(`${address} ${type}`)];
  }

  isMet(terms: string[], facts: () => Facts): boolean {
    const placed = this.places.every((term) => terms.includes(term));
    return placed && this.tests.every((test) => test(facts()));
  }
}

export function search(records: Records, text: string, position: number): Matches {
  const copied = EXPRESSION.exec(text)?.[2];
  const named = records.find(copied?.replace(/\\(.)/g, "$1") ?? text.trim());
  let found =
    named && (copied !== undefined || text.includes(":")) ? [named] : placesOf(records, text);
  if (!found.length) found = placesOf(records, copied ?? text.replace(VARIABLE, ""));
  // A module that ran one op is drawn as that op, and a click on it selects the op.
  const drawn = found.map((at) =>
    at.kind === "call" && at.stop - at.start === 1 ? records.place("op", at.start) : at,
  );
  const places = [...new Map(drawn.map((at) => [at.kind + at.index, at])).values()];
  return { total: places.length, place: places.at(position % places.length) ?? null };
}

function placesOf(records: Records, text: string): Place[] {
  const query = new Query(text);
  if (!query.places.length && !query.tests.length) return [];
  const inexact = (at: Place) => Number(!query.words.includes(at.key.toLowerCase()));
  return [...callsAndOps(records, query), ...params(records, query)].sort(
    (a, b) => inexact(a) - inexact(b) || a.start - b.start || b.stop - a.stop,
  );
}

function* callsAndOps(records: Records, query: Query): Generator<Place> {
  const { calls, ops } = records.document;
  const { places, words, tests } = query;
  const around: string[][] = [];
  for (const [index, call] of calls.entries()) {
    const met = query.metBy(records.moduleOf(call));
    const all = [...new Set([...met, ...(around[call.parent ?? -1] ?? [])])];
    around.push(all);
    const named = call.module > 0 && met.some((term) => words.includes(term));
    if (named && !tests.length && places.every((term) => all.includes(term))) {
      yield records.place("call", index);
    }
  }
  for (const op of ops) {
    const own = query.wordsIn(`${op.label} ${op.name ?? ""}`);
    if (!(own.length || tests.length || !words.length)) continue;
    const facts = () => ({ record: op, funcs: [op.func], states: statesOf(op) });
    if (query.isMet([...own, ...(around[op.call] ?? [])], facts)) {
      yield records.place("op", op.index);
    }
  }
}

function* params(records: Records, query: Query): Generator<Place> {
  const { ops, modules, params } = records.document;
  const byAddress = new Map(modules.map((module) => [module.address, module]));
  for (const [index, record] of params.entries()) {
    const paths = [record.address, ...(record.aliases ?? [])].map((it) => it.split("."));
    const own = query.words.filter((word) => {
      const text = word.replace(/(?<=.)\[[\d,]*\]$/, "");
      const whole = (parts: string[]) => parts.join(".").toLowerCase();
      return paths.some(
        (parts) =>
          (has(whole(parts), word) && !has(whole(parts.slice(0, -1)), word)) ||
          `.${whole(parts)}`.endsWith(`.${text}`),
      );
    });
    if (!own.length) continue;
    const around = paths
      .flatMap((parts) =>
        parts.flatMap((_, at) => byAddress.get(parts.slice(0, at).join(".")) ?? []),
      )
      .flatMap((module) => query.metBy(module));
    const facts = () => ({
      record,
      funcs: ops.flatMap(({ args, func }) => (args?.some((it) => it.param === index) ? func : [])),
      states: ops.flatMap(({ nonfinite }) =>
        nonfinite?.cause?.param === index ? ["nonfinite", nonfinite.cause.value.slice(-3)] : [],
      ),
    });
    if (query.isMet([...own, ...around], facts)) yield records.place("param", index);
  }
}

const statesOf = ({ nonfinite, mutates }: OpRecord) => [
  nonfinite && "nonfinite",
  nonfinite?.nan && "nan",
  (nonfinite?.posinf || nonfinite?.neginf) && "inf",
  mutates != null && "inplace",
];

function testFor(term: string): (facts: Facts) => boolean {
  const [, field, value = ""] = TENSOR_FIELD.exec(term) ?? [];
  if (field === "func") return ({ funcs }) => funcs.some((func) => func.toLowerCase() === value);
  if (field === "dtype") {
    return ({ record }) => (record.dtype ?? "").startsWith(value.replace(/^torch\./, ""));
  }
  if (field === "shape") {
    const sizes = value.match(/\d+|\*/g) ?? [];
    return ({ record: { shape } }) =>
      shape?.length === sizes.length &&
      sizes.every((size, axis) => size === "*" || size === String(shape[axis]));
  }
  const state = value.replaceAll("-", "");
  if (!STATES.includes(state)) throw new Error(`is: takes one of ${STATES.join(", ")}`);
  return ({ states }) => states.includes(state);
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
