/** From values to colours: a ramp that diverges around zero, and four kinds of cell outside it. */

export const KINDS = {
  nan: { name: "NaN", light: "#e600a0", dark: "#ff4fc3", lines: [45, 135] },
  posinf: { name: "+inf", light: "#18181c", dark: "#ffffff", lines: [90] },
  neginf: { name: "-inf", light: "#4fa58f", dark: "#2f8571", lines: [0] },
  masked: { name: "masked", light: "#b0b4bc", dark: "#565b66", lines: [135] },
} as const;
export type Kind = keyof typeof KINDS;

const RAMPS = {
  light: ["#215496", "#74a6d0", "#f6f5f2", "#e8a068", "#a64418"],
  dark: ["#9fd0ff", "#3f76ad", "#22252b", "#b0642e", "#ffc98a"],
};
const SHADES = 255;

export type Rgb = [number, number, number];
export const rgb = (hex: string) =>
  [1, 3, 5].map((at) => Number.parseInt(hex.slice(at, at + 2), 16)) as Rgb;

/** A fault wins its group of cells, so that a single one shows however far out the view is. */
export function kindOf(low: number, high: number, lowest: number | null): Kind | undefined {
  if (Number.isNaN(high)) return "nan";
  if (high === Infinity) return "posinf";
  if (low === -Infinity) return "neginf";
  return low === lowest ? "masked" : undefined;
}

const [light, dark] = [RAMPS.light, RAMPS.dark].map((ramp) => {
  const stops = ramp.map(rgb);
  return Array.from({ length: SHADES }, (_, shade) => {
    const at = (shade / (SHADES - 1)) * (stops.length - 1);
    const [from, to] = [stops[Math.floor(at)], stops[Math.ceil(at)]] as [Rgb, Rgb];
    return from.map((part, i) => Math.round(part + ((to[i] ?? 0) - part) * (at % 1))) as Rgb;
  });
}) as [Rgb[], Rgb[]];

export interface Range {
  min: number;
  max: number;
  /** The strongest colour stands for at least this, however small the values are. */
  least?: number;
  /** A pooled group shows whichever of its extremes is further from this. */
  centre?: number;
  /** Magnitudes above it are on a logarithmic scale. */
  knee?: number;
  /** The small multiples that have a range of their own. */
  panels?: [facet: number, min: number, max: number][];
  /** Whether the values are bytes, of which an image's white is 255. */
  bytes?: boolean;
}

export class Scale {
  /** The magnitude that gets the strongest colour. */
  readonly limit: number;
  readonly knee?: number;
  readonly key: string;
  private readonly panels = new Map<number, Scale>();

  constructor(
    private readonly range: Range,
    readonly theme: "light" | "dark",
  ) {
    const { min, max, least = 0, knee, panels = [] } = range;
    this.limit = Math.max(max, -min, least);
    this.knee = knee && Math.min(Math.max(knee, this.limit / 1e12), this.limit / 10);
    this.key = JSON.stringify([range, theme]);
    for (const [facet, min, max] of panels) {
      this.panels.set(facet, new Scale({ ...range, min, max, panels: [] }, theme));
    }
  }

  /** Whether one ramp describes every small multiple. */
  get shared(): boolean {
    return [...this.panels.values()].every(({ limit }) => limit === this.limit);
  }

  get caption(): string {
    return (this.range.min < 0 ? "±" : "≤") + short(this.limit, 2);
  }

  of(facet: number): Scale {
    return this.panels.get(facet) ?? this;
  }

  /** The values of black and of white in a colour image. The span holds 0, so white stays white. */
  get imageSpan(): [black: number, white: number] {
    const { min, max, bytes } = this.range;
    return min < 0 ? [min, Math.max(max, 0)] : [0, Math.max(max, bytes && max > 1 ? 255 : 1)];
  }

  /** One channel of a colour image, from 0 to 255. */
  brightness(value: number): number {
    const [black, white] = this.imageSpan;
    return (255 * (value - black)) / (white - black);
  }

  /** From -1 to 1. */
  position(value: number): number {
    const { limit, knee } = this;
    const at = knee ? Math.asinh(value / knee) / Math.asinh(limit / knee) : value / limit;
    return Math.max(-1, Math.min(1, at || 0));
  }

  colour(value: number): Rgb {
    return this.shade(this.position(value));
  }

  shade(position: number): Rgb {
    const shades = this.theme === "dark" ? dark : light;
    return shades[Math.round(((position + 1) / 2) * (SHADES - 1))] as Rgb;
  }

  extreme(low: number, high: number): number {
    const { centre = 0 } = this.range;
    return high - centre >= centre - low ? high : low;
  }
}

/** A short form for cells and legends. Exact values come from the kernel, as text. */
export function short(value: number, digits = 3): string {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "+inf" : "-inf";
  const size = Math.abs(value);
  if (size >= 1e6 || (size < 1e-3 && size > 0)) {
    return value.toExponential(digits - 2).replace("e+", "e");
  }
  if (size >= 10 ** digits) return `${Math.round(value)}`;
  return `${Number(size < 0.1 ? value.toFixed(digits + 1) : value.toPrecision(digits))}`;
}
