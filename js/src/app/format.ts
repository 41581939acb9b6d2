/** Numbers and shapes as people read them. */

/** Three significant digits, in powers of 1,000, as on the cards. */
function scaled(value: number, units: string[]): string {
  const rounded = Number(value.toPrecision(3));
  const step = Math.min(Math.floor(Math.log10(Math.max(rounded, 1)) / 3), units.length - 1);
  return `${Number((rounded / 1000 ** step).toPrecision(3))}${units[step]}`;
}

export const count = (value: number) => scaled(value, ["", "K", "M", "G", "T", "P"]);
export const bytes = (value: number) => scaled(value, [" B", " kB", " MB", " GB", " TB", " PB"]);
export const shape = (sizes?: number[] | null) => (sizes ? sizes.join("×") || "scalar" : "");
export const counted = (count: number, noun: string) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const reason = (error: unknown) => (error instanceof Error ? error.message : String(error));

export function duration(seconds: number): string {
  return seconds ? scaled(seconds * 1e6, [" µs", " ms", " s"]) : "0 s";
}

/** Such as "3 NaN, 2 +inf"; empty when there are none. */
export function nonfiniteText(found: { nan: number; posinf: number; neginf: number }): string {
  return Object.entries({ NaN: found.nan, "+inf": found.posinf, "-inf": found.neginf })
    .flatMap(([name, cells]) => (cells ? `${cells.toLocaleString("en")} ${name}` : []))
    .join(", ");
}

export function magnitude(value: number): string {
  const plain = value === 0 || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e5);
  return plain ? String(Number(value.toPrecision(3))) : value.toExponential(1);
}
