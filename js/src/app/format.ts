/** Numbers and shapes as people read them. */

function scaled(value: number, base: number, units: string[]): string {
  const power = Math.floor(Math.log(Math.max(value, 1)) / Math.log(base) + 1e-9);
  const step = Math.min(power, units.length - 1);
  return `${step ? Number((value / base ** step).toPrecision(3)) : value}${units[step]}`;
}

export const count = (value: number) => scaled(value, 1000, ["", "K", "M", "G", "T", "P"]);
export const bytes = (value: number) => scaled(value, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
export const shape = (sizes?: number[] | null) => (sizes ? sizes.join("×") || "scalar" : "");
export const reason = (error: unknown) => (error instanceof Error ? error.message : String(error));

export function magnitude(value: number): string {
  const plain = value === 0 || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e5);
  return plain ? String(Number(value.toPrecision(3))) : value.toExponential(1);
}
