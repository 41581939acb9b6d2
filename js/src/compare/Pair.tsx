/** In the inspector: the selection's record in both runs, side by side, and what changed there. */

import { useEffect, useState } from "preact/hooks";
import type { Details, Place } from "../generated/graph/schema";
import { Row } from "./Changes";
import { type Comparison, NAMES, other } from "./model";

const MAX_ROWS = 4;

export function Pair({ comparison, details }: { comparison: Comparison; details: Details }) {
  const side = comparison.side.value;
  const { place } = details;
  const key = comparison.partner(place);
  const [found, setFound] = useState<{ of: Details; partner: Details }>();
  useEffect(() => {
    if (key === undefined || place.kind === "group") return;
    const stop = new AbortController();
    const source = comparison.sources[other(side)];
    source
      .request<Place | null>({ type: "graph_find", key }, stop.signal)
      .then(async ({ result }) => {
        const request = { type: "graph_details", kind: result?.kind, index: result?.index };
        const reply = await source.request<Details>(request, stop.signal);
        setFound({ of: details, partner: reply.result });
      })
      .catch((error) => {
        if (!stop.signal.aborted) comparison.app.report(error);
      });
    return () => stop.abort();
  }, [details, key, side]);

  if (found?.of !== details) return null;
  const [own, theirs] = [facts(details), facts(found.partner)];
  const [before, after] = side === "before" ? [own, theirs] : [theirs, own];
  return (
    <div class="compare-pair">
      <h3>Before and after</h3>
      <table>
        <tr>
          <td />
          <th>Before</th>
          <th>After</th>
        </tr>
        {[...new Set([...before.keys(), ...after.keys()])].map((name) => (
          <tr key={name} class={before.get(name) === after.get(name) ? "" : "compare-differs"}>
            <th>{name}</th>
            <td>{before.get(name) ?? "–"}</td>
            <td>{after.get(name) ?? "–"}</td>
          </tr>
        ))}
      </table>
    </div>
  );
}

/** How the selection fared: the error of its value, and the records that concern it. */
export function Verdict({ comparison, details }: { comparison: Comparison; details: Details }) {
  const [view, side] = [comparison.view.value, comparison.side.value];
  if (!view) return null;
  const { place, param } = details;
  const entries = view.entries.filter((entry) =>
    param
      ? entry.subject === param.address
      : entry[side].some((op) => op >= place.start && op < place.stop),
  );
  return (
    <div class="compare-verdict">
      {comparison.partner(place) === undefined && (
        <p class="muted">It has no partner in {NAMES[other(side)]}.</p>
      )}
      {entries.slice(0, MAX_ROWS).map((entry, position) => (
        <Row key={position} entry={entry} />
      ))}
      {entries.length > MAX_ROWS && (
        <p class="muted">
          Shown {MAX_ROWS} of {entries.length}; the rest are under Changes.
        </p>
      )}
      <Outcome comparison={comparison} index={valueIndex(details)} />
    </div>
  );
}

/** The op whose value stands for the selection: for a module, its first output. */
export const valueIndex = ({ op, call }: Details) => op?.index ?? call?.outputs?.[0] ?? -1;

function Outcome({ comparison, index }: { comparison: Comparison; index: number }) {
  const { before, after } = comparison.pair(index);
  if (before === undefined || after === undefined) return null;
  const reason = comparison.skipped.value.get(after);
  if (reason) return <p class="muted">Values not compared: {reason}.</p>;
  const view = comparison.view.value;
  const error = view?.errors[after];
  if (!error) return <p>The values are identical.</p>;
  const [relative, largest, cells] = error;
  const heatmap = view?.heatmaps[after];
  return (
    <>
      <p>
        Relative error <b>{size(relative)}</b> (this op adds {size(view?.added?.[after] ?? 0)}),
        largest <b>{size(largest)}</b>;{" "}
        {cells
          ? `${cells.toLocaleString("en")} cell${cells > 1 ? "s" : ""} beyond tolerance`
          : "within tolerance"}
        .
      </p>
      {heatmap && <img class="compare-heatmap" src={heatmap.image} alt="After minus before" />}
      {!comparison.app.live && (
        <p class="muted">{heatmap?.caption ?? "This file has no heatmap of this difference."}</p>
      )}
    </>
  );
}

export function size(error: number): string {
  if (error >= 1e308) return "∞";
  return error && (error < 1e-3 || error >= 1e5) ? error.toExponential(2) : String(error);
}

function facts({ op, param, module, labels = {}, params = {} }: Details): Map<string, string> {
  const tensor = op ?? param;
  const rows: [string, string | undefined][] = [
    ["label", op?.label],
    ["address", param?.address],
    ["module", module?.address],
    ["class", op ? undefined : module?.type],
    ["shape", tensor?.shape ? `[${tensor.shape.join(", ")}]` : undefined],
    ["dtype", tensor?.dtype],
    ["source", op?.source ? `${op.source.file.split(/[/\\]/).pop()}:${op.source.line}` : undefined],
    ["edit", op?.intervention],
    ...(op?.args ?? []).map((arg): [string, string | undefined] => [
      `arg ${arg.name}`,
      arg.text ?? params[arg.param ?? -1]?.address ?? labels[arg.op ?? -1],
    ]),
  ];
  return new Map(rows.filter((row): row is [string, string] => Boolean(row[1])));
}
