/** The list of differences, a section at a time. Each record leads to its place in the graph. */

import { useState } from "preact/hooks";
import type { Entry } from "../generated/questions/compare/view/graphs";
import { COLOURS, markOfEntry } from "./marks";
import type { Comparison } from "./model";

const PAGE = 25;
const TITLES: Record<Entry["section"], string> = {
  computation: "Computation",
  wiring: "Wiring and sharing",
  observation: "Runtime observations",
  condition: "Conditions",
  unmatched: "Unmatched",
};

export function Changes({ comparison }: { comparison: Comparison }) {
  const view = comparison.view.value;
  if (!view) return <p class="muted">Loading the comparison…</p>;
  const findings = Object.entries(view.findings);
  // Pairing by values compares no computation or wiring, so it must not say that none differs.
  const sections = Object.entries(TITLES).filter(
    ([section]) => !view.by_values || view.entries.some((entry) => entry.section === section),
  );
  return (
    <div class="compare-changes">
      {view.notes.map((line) => (
        <p key={line} class="muted">
          {line}
        </p>
      ))}
      {sections.map(([section, title]) => (
        <Section
          key={section}
          title={title}
          entries={view.entries.filter((entry) => entry.section === section)}
          comparison={comparison}
        />
      ))}
      {findings.length > 0 && <h3>Values</h3>}
      {view.plot && <img src={view.plot} alt="Relative error by depth" />}
      {findings.map(([name, text]) => (
        <p key={name}>
          <b class="compare-finding">{name}:</b> {text}
        </p>
      ))}
    </div>
  );
}

function Section(props: { title: string; entries: Entry[]; comparison: Comparison }) {
  const { title, entries, comparison } = props;
  const [shown, setShown] = useState(PAGE);
  return (
    <>
      <h3>
        {title} · {entries.length ? entries.length.toLocaleString("en") : "none"}
      </h3>
      {entries.slice(0, shown).map((entry, position) => (
        <Row key={position} entry={entry} onOpen={() => comparison.reveal(entry)} />
      ))}
      {entries.length > shown && (
        <button type="button" class="link" onClick={() => setShown(shown + PAGE)}>
          Shown {shown} of {entries.length.toLocaleString("en")}: show more
        </button>
      )}
    </>
  );
}

export function Row({ entry, onOpen }: { entry: Entry; onOpen?: () => void }) {
  const ops = Math.max(entry.before.length, entry.after.length);
  return (
    <div class="compare-row" style={{ borderColor: ops ? COLOURS[markOfEntry(entry)] : undefined }}>
      <b>{entry.kind}</b>{" "}
      {onOpen && ops ? (
        <button type="button" class="link" onClick={onOpen}>
          {entry.subject}
        </button>
      ) : (
        entry.subject
      )}
      <div class="muted">{entry.detail}</div>
    </div>
  );
}
