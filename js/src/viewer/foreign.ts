// biome-ignore-all lint/suspicious/noControlCharactersInRegex: files are known by such bytes.
/** Names the files that people are likely to bring in place of a snapshot, and says what to do. */

export const HEAD_BYTES = 1024;
export const FROM_MODEL = "Write one from the model with tl.export.snapshot(tl.trace(model, x)).";
const CONVERT =
  "Write a snapshot of it in Python with tl.export.snapshot(tl.load(path)), " +
  "or for a run with tl.export.snapshot(tl.load(path).fault.trace).";

/** By how the file begins, a character for each byte. The first that fits counts. */
export const OTHER_FILES: [RegExp, string][] = [
  [
    /\0{4}\{.*"torchlens_nb\.trace"/s,
    `a saved trace or a saved run, which holds values. ${CONVERT}`,
  ],
  [/\0{4}\{"/, `a safetensors file, which holds weights and no graph. ${FROM_MODEL}`],
  [
    /^(\xef\xbb\xbf)?\s*<.*base-uri 'none'; form-action 'none'/s,
    "a report or another page of ours, which needs no viewer. Open it in the browser itself.",
  ],
  [/^\s*</, `a web page or an image, not a snapshot. ${FROM_MODEL}`],
  [/^PK/, `a zip archive, such as torch.save writes. ${FROM_MODEL}`],
  [
    /^\x1f\x8b|^BZh\d|^\xfd7zXZ|^\x28\xb5\x2f\xfd/,
    "a compressed file. Unpack it first, as with gunzip.",
  ],
  [/^\x89PNG|^\xff\xd8\xff|^GIF8|^RIFF.{4}WEBP/s, `a picture, not a snapshot. ${FROM_MODEL}`],
  [/^%PDF/, `a PDF, not a snapshot. ${FROM_MODEL}`],
  [/^version https:..git-lfs/, "a Git LFS pointer. Fetch the file itself with git lfs pull."],
  // Text has no zero bytes, except in UTF-16, which begins with a byte-order mark.
  [/^(?!\xff\xfe|\xfe\xff).*\0/s, `a binary file, not a snapshot. ${FROM_MODEL}`],
];

/** The words that follow "it is not a snapshot". */
export function describeJson(plain: unknown): string {
  const { format, nbformat } = Object(plain);
  if (nbformat) return ", but a notebook";
  if (typeof format !== "string") return "";
  return `, but another tool's file, of the format '${format.slice(0, 60)}'`;
}
