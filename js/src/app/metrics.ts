/** The browser's side of the table of metrics, which is generated from records/metrics.py. */

import type { Overview } from "../generated/graph/schema";
import { METRICS, type Totals, type Unit } from "../generated/records/metrics";
import { bytes, count, duration, magnitude } from "./format";

type Metric = (typeof METRICS)[number];

export const FORMATS: Record<Unit, (value: number) => string> = {
  bytes,
  flops: count,
  seconds: duration,
  magnitude,
};

/** The metrics that this capture measured. */
export const metricsOf = (overview?: Overview): Metric[] =>
  METRICS.filter(({ needs, key }) => {
    if (needs === "gradients") return overview?.has_gradients;
    return needs === "nothing" || overview?.root[key] != null;
  });

/** Null is unknown. A node leaves out a number that equals the metric's default. */
export const amountOf = (metric: Metric, totals: Totals): number | null =>
  totals[metric.key] ?? metric.default;
