/** The histogram, which doubles as the colour legend, with the statistics and the special cells. */

import type { Signal } from "@preact/signals";
import { counted } from "../app/format";
import { KINDS, type Kind, short } from "./colours";
import type { Model } from "./model";
import { swatch } from "./paint";

export function Summary({ model }: { model: Model }) {
  const summary = model.summary.value;
  if (model.gated.value) {
    const scan = () => {
      model.scanAnyway.value = true;
    };
    return (
      <div class="array-row array-wrap">
        <span class="muted">
          Colours span ±{short(model.scale.value.limit)}, the largest value seen.
        </span>
        <button type="button" onClick={scan}>
          Compute statistics of {model.rangeCells.value.toLocaleString("en")} cells
        </button>
      </div>
    );
  }
  if (!summary) return <p class="muted">Computing statistics…</p>;
  const { stats, histogram, fresh } = summary;
  const scale = model.scale.value;
  const [min, max] = [stats.min ?? 0, stats.max ?? 0];
  const bins = histogram.counts.length;
  const edge = (bin: number) => min * (1 - bin / bins) + max * (bin / bins);
  const tallest = Math.log1p(Math.max(...histogram.counts));
  // Without one ramp for the whole picture, the histogram is no legend.
  const legend = scale.shared && !model.slicing.value.roles.includes("rgb");
  const percent = (100 * stats.zeros) / stats.count;
  return (
    <div class="array-summary" aria-busy={!fresh}>
      {bins > 0 && (
        <>
          <div class="array-histogram">
            {histogram.counts.map((count, bin) => (
              <span
                key={bin}
                title={`${short(edge(bin))} to ${short(edge(bin + 1))}: ${counted(count, "cell")} (heights are logarithmic)`}
                style={{ borderColor: legend ? `rgb(${scale.colour(edge(bin + 0.5))})` : "" }}
              >
                <i
                  style={{
                    height: `${count && Math.max(6, (100 * Math.log1p(count)) / tallest)}%`,
                  }}
                />
              </span>
            ))}
          </div>
          <div class="array-row array-stats">
            {(["min", "mean", "std", "max"] as const).map((name) => (
              <span key={name}>
                <span class="muted">{name}</span> {short(stats[name] ?? 0, 4)}
              </span>
            ))}
          </div>
        </>
      )}
      <div class="array-row array-wrap">
        <span class="muted">
          {counted(stats.count, "cell")}
          {stats.zeros > 0 &&
            `, ${percent > 99 || percent < 1 ? stats.zeros.toLocaleString("en") : `${Math.round(percent)}%`} zero`}
        </span>
        {(Object.keys(KINDS) as Kind[]).map(
          (kind) =>
            stats[kind] > 0 && (
              <button
                key={kind}
                type="button"
                title="Go to the first"
                onClick={() => model.jump(kind, model.rangeBox.value)}
              >
                <i
                  class="array-swatch"
                  style={{ background: `url(${swatch(kind, scale.theme).toDataURL()})` }}
                />
                {stats[kind].toLocaleString("en")} {KINDS[kind].name}
              </button>
            ),
        )}
      </div>
      <div class="array-row array-wrap">
        <Choice
          name="Range"
          of={model.range}
          options={{ slice: "each slice", tensor: "whole tensor" }}
        />
        <Choice
          name="Colours"
          of={model.curve}
          options={{
            auto: model.curve.value === "auto" ? `auto (${scale.knee ? "log" : "linear"})` : "auto",
            linear: "linear",
            log: "log",
          }}
        />
      </div>
    </div>
  );
}

function Choice<T extends string>(props: {
  name: string;
  of: Signal<T>;
  options: Record<T, string>;
}) {
  return (
    <label class="array-row">
      <span class="muted">{props.name}</span>
      <select
        aria-label={props.name}
        value={props.of.value}
        onChange={(event) => {
          props.of.value = event.currentTarget.value as T;
        }}
      >
        {Object.entries<string>(props.options).map(([value, text]) => (
          <option key={value} value={value}>
            {text}
          </option>
        ))}
      </select>
    </label>
  );
}
