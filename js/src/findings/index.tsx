/** Findings in the explorer: a mark on each op, a strip that steps through them, and a list. */

import { signal } from "@preact/signals";
import type { Feature } from "../app/feature";
import type { FindingRecord } from "../generated/records/findings";
import css from "./findings.css";

const opsOf = ({ op, also = [] }: FindingRecord) => (op == null ? [] : [op, ...also]);
const touches = (finding: FindingRecord, { start, stop }: { start: number; stop: number }) =>
  opsOf(finding).some((op) => start <= op && op < stop);

function Facts({ finding }: { finding: FindingRecord }) {
  return (
    <>
      {finding.evidence && <div>{finding.evidence}.</div>}
      {finding.advice && <div class="muted">Try: {finding.advice}.</div>}
    </>
  );
}

export const feature: Feature = (app) => {
  const all = () => app.overview.value?.findings ?? [];
  // The finding that was last gone to. It is forgotten when the explorer moves to another run.
  const chosen = signal<FindingRecord>();
  const position = () => (chosen.value ? all().indexOf(chosen.value) : -1);

  function go(finding?: FindingRecord) {
    chosen.value = finding;
    if (finding?.op != null) app.select(finding.op).catch(app.report);
    // One about a whole step has no op to go to, so the list tells of it.
    else app.panel.value = "Findings";
  }

  function Banner() {
    const [findings, at] = [all(), position()];
    const shown = findings[Math.max(at, 0)];
    if (!shown) return null;
    return (
      <nav class="findings-banner" aria-label="Findings">
        <button
          type="button"
          aria-label="Previous finding"
          onClick={() => go(findings.at(Math.max(at, 0) - 1))}
        >
          ‹
        </button>
        <button
          type="button"
          aria-label="Next finding"
          onClick={() => go(findings[(at + 1) % findings.length])}
        >
          ›
        </button>
        <b>
          Finding {Math.max(at, 0) + 1} of {findings.length}
        </b>
        <button type="button" class="link" onClick={() => go(shown)}>
          {shown.code}: {shown.what}
        </button>
      </nav>
    );
  }

  const List = () => (
    <>
      {all().map((finding, at) => (
        <div key={at} class="finding" aria-current={at === position()}>
          <b>{finding.code}</b> {finding.what}
          <div>
            <button type="button" class="link" onClick={() => go(finding)}>
              {finding.place}
            </button>
          </div>
          <Facts finding={finding} />
        </div>
      ))}
    </>
  );

  return {
    css,
    Banner,
    panels: () => (all().length ? [{ name: "Findings", View: List }] : []),
    Lead: ({ details: { place } }) => (
      <>
        {all().map(
          (finding, at) =>
            place.kind !== "param" &&
            touches(finding, place) && (
              <div key={at} class="finding">
                <b>{finding.code}</b> {finding.what}
                <Facts finding={finding} />
              </div>
            ),
        )}
      </>
    ),
    badge: (node) => {
      // An open box leaves the mark to what is inside it.
      if (node.scope && app.open.value.has(node.scope)) return undefined;
      return all().some((finding) => touches(finding, node)) ? "!" : undefined;
    },
  };
};
