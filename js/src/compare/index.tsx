/** A comparison in the explorer: changes coloured, a Before / After switch, and the difference. */

import type { Feature } from "../app/feature";
import type { ComparisonView } from "../generated/questions/compare/view/graphs";
import { Changes } from "./Changes";
import css from "./compare.css";
import { COLOURS } from "./marks";
import { Comparison, NAMES } from "./model";
import { Pair, size, Verdict, valueIndex } from "./Pair";

export const feature: Feature = (app) => {
  // A file holds the view itself; a widget only says that there is one.
  const given = app.synced<ComparisonView | true>("comparison").value;
  if (!given) return undefined;
  const comparison = new Comparison(app);
  const { view, side, showDifference } = comparison;
  if (given === true) comparison.fetch().catch(app.report);
  else view.value = given;
  app.overlay.value = "Changes";
  // In a quantized model every layer differs, and what counts is how much each adds.
  app.effect(() => {
    if (view.value?.most_added != null) app.overlay.value = "Added error";
  });
  app.effect(() => {
    app.member.value = `.${side.value}`;
  });

  /** The op of `after` whose difference can be drawn for this op of the run on show. */
  const comparable = (index: number) => {
    const { before, after } = comparison.pair(index);
    return before === undefined || comparison.skipped.value.has(after ?? -1) ? undefined : after;
  };

  return {
    css,
    overlays: [
      { name: "Changes", categories: COLOURS, category: (node) => comparison.mark(node) },
      { name: "Relative error", value: (node) => comparison.error(node), format: size },
      { name: "Added error", value: (node) => comparison.error(node, "added"), format: size },
    ],
    panels: [{ name: "Changes", View: () => <Changes comparison={comparison} /> }],
    Banner: () => {
      const worst = view.value?.most_added ?? undefined;
      const first = worst ?? view.value?.first ?? undefined;
      return (
        <div class="compare-banner">
          <fieldset class="compare-switch" aria-label="Run shown">
            {(["before", "after"] as const).map((which) => (
              <button
                key={which}
                type="button"
                aria-pressed={side.value === which}
                disabled={!view.value}
                onClick={() => comparison.show(which)}
              >
                {NAMES[which]}
              </button>
            ))}
          </fieldset>
          <span class="compare-headline">
            <b>Showing {NAMES[side.value]}.</b> {view.value?.headline}
          </span>
          {first !== undefined && (
            <button type="button" onClick={() => comparison.show("after", first)}>
              {worst === undefined ? "First divergence" : "Most error"}
            </button>
          )}
        </div>
      );
    },
    Lead: ({ details }) => <Verdict comparison={comparison} details={details} />,
    Section: ({ details }) => <Pair comparison={comparison} details={details} />,
    ValueControls: ({ details }) =>
      comparable(valueIndex(details)) !== undefined ? (
        <fieldset class="compare-switch" aria-label="Value shown">
          {[true, false].map((difference) => (
            <button
              key={String(difference)}
              type="button"
              aria-pressed={showDifference.value === difference}
              onClick={() => {
                showDifference.value = difference;
              }}
            >
              {difference ? "Difference" : `Value in ${NAMES[side.value]}`}
            </button>
          ))}
        </fieldset>
      ) : null,
    value: (shown) => {
      const index = shown.target.kind === "op" ? comparable(shown.target.index) : undefined;
      if (index === undefined || !showDifference.value) return shown;
      const source = comparison.sources.difference;
      return {
        source,
        target: { kind: "op", index },
        expression: `${app.root.value}.difference(${index})`,
      };
    },
    badge: (node) => {
      const worst = view.value?.most_added;
      const index = node.stop - node.start === 1 ? comparison.pair(node.start).after : undefined;
      if (index === undefined || index !== (worst ?? view.value?.first)) return undefined;
      return worst == null ? "first" : "most";
    },
  };
};
