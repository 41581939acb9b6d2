/** Reads and writes snapshot files. All of a file is checked before any of it is used. */

import type { Snapshot } from "../generated/export/snapshots";
import { checkLimit, NO_NOTES } from "../notes/model";
import { describeJson, FROM_MODEL, HEAD_BYTES, OTHER_FILES } from "./foreign";
import { checkSchema, type Schema } from "./schema";
import { checkStructure, demand } from "./validate";

const FORMAT = "torchlens_nb.snapshot/1";
const SCHEMA_ID = "torchlens_nb/1";
const [MAX_MIB, MAX_OPS, MAX_LEVELS] = [96, 200_000, 64];
const UNSAFE_KEYS = new Set(["__proto__", "constructor", "prototype"]);

export async function readSnapshot(file: Blob, schema: Schema): Promise<Snapshot> {
  // This comes first, because a saved trace is often larger than any snapshot may be.
  const head = String.fromCharCode(
    ...new Uint8Array(await file.slice(0, HEAD_BYTES).arrayBuffer()),
  );
  const other = OTHER_FILES.find(([start]) => start.test(head));
  demand(!other, `it is ${other?.[1]}`);
  checkSize(file);
  const plain = parse(new Uint8Array(await file.arrayBuffer()));
  const format = (plain as Partial<Snapshot> | null)?.format;
  if (typeof format !== "string" || !format.startsWith("torchlens_nb.snapshot")) {
    throw new Error(`it is not a snapshot${describeJson(plain)}. ${FROM_MODEL}`);
  }
  checkVersion(format, FORMAT);
  // Before the fields, which another version may well have changed.
  const { schema: version } = Object((plain as Partial<Snapshot>).document);
  if (typeof version === "string") checkVersion(version, SCHEMA_ID);
  checkKeys(plain as object);
  checkSchema(plain, schema);
  const snapshot = plain as Snapshot;
  snapshot.notes = { ...NO_NOTES, ...snapshot.notes };
  checkLimit(snapshot.document.ops.length, MAX_OPS, "ops");
  checkStructure(snapshot, MAX_LEVELS);
  return snapshot;
}

export function writeSnapshot(snapshot: Snapshot): Blob {
  const file = new Blob([JSON.stringify(snapshot)], { type: "application/json" });
  checkSize(file);
  return file;
}

function checkVersion(found: string, known: string): void {
  const advice =
    "If a newer release wrote it, make the viewer anew with that: torchlens-nb viewer.";
  demand(
    found === known,
    `unsupported version ${found.slice(0, 60)}; this viewer reads ${known}. ${advice}`,
  );
}

function checkSize({ size }: Blob): void {
  const cause = `${size.toLocaleString("en")} bytes, past the limit of ${MAX_MIB} MiB`;
  demand(size <= MAX_MIB << 20, cause);
}

function parse(bytes: Uint8Array): unknown {
  // Windows saves "Unicode" as UTF-16 behind a byte-order mark, which the decoder then drops.
  const encoding = bytes[0] === 0xff ? "utf-16le" : bytes[0] === 0xfe ? "utf-16be" : "utf-8";
  try {
    return JSON.parse(new TextDecoder(encoding, { fatal: true }).decode(bytes));
  } catch {
    throw new Error(`it is not valid JSON, or it is cut short. ${FROM_MODEL}`);
  }
}

function checkKeys(value: object, level = 1): void {
  if (level > MAX_LEVELS) throw new Error(`the JSON nests past the limit of ${MAX_LEVELS} levels`);
  const unsafe = Array.isArray(value)
    ? undefined
    : Object.keys(value).find((key) => UNSAFE_KEYS.has(key));
  if (unsafe) throw new Error(`unsafe key ${unsafe}`);
  for (const inner of Object.values(value)) {
    if (inner && typeof inner === "object") checkKeys(inner, level + 1);
  }
}
