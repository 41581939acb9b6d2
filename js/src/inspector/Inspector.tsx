/** The side bar's first tab: the selection's value and record, or else the model's totals. */

import type { ShownValue } from "../app/feature";
import type { App } from "../app/state";
import { ArrayViewer } from "../array/ArrayViewer";
import type { Preview } from "../generated/explorer/array_schema";
import type { Details, Scope } from "../generated/graph/schema";
import { Copy, Facts } from "./parts";
import { NonFinite, Origin, Record, tensorText, totals } from "./Record";
import { Unnamed } from "./Unnamed";

export function Inspector({ app }: { app: App }) {
  const [overview, place, latest] = [app.overview.value, app.selection.value, app.details.value];
  // Until the selection's own record arrives, which takes long in a busy kernel, none is shown.
  const details =
    latest?.place.kind === place?.kind && latest?.place.key === place?.key ? latest : undefined;
  const node = place ? app.selectedNode.value : overview?.root;
  const error = app.detailsError.value;
  const atFault = node?.health === "bad" && place?.key === overview?.selected?.key;
  // The value is asked for along with its record, which saves a round trip.
  const early = place && (place.kind === "op" || previewOf(app)) && !details && !error;
  const valued: Details | undefined = early ? { place } : details;
  const waiting = !!place && place.kind !== "group" && !details && !error;
  const record = details?.op ?? details?.param;
  const title = details?.place.key ?? (node?.scope && !waiting ? node.title : place?.key);
  const kind = details?.op ? details.op.name : (details?.param?.kind ?? details?.module?.type);
  return (
    <div class="inspector" aria-busy={waiting}>
      {overview && (!place || atFault) && (
        <p class={`verdict ${overview.status}${overview.findings?.length ? " has-findings" : ""}`}>
          {overview.headline}
        </p>
      )}
      <header>
        <h2>{title?.split(/(?<=\.)/).flatMap((part, at) => [part, <wbr key={at} />])}</h2>
        <span class="muted">
          {details
            ? [kind, record && tensorText(record)].filter(Boolean).join(" · ")
            : place && node?.subtitle}
        </span>
      </header>
      {error && <p class="error">{error}</p>}
      {details && (
        <>
          <Copy
            text={app.synced("root").value ? tensorExpression(app, details) : details.place.key}
          />
          <Unnamed app={app} noun="trace" />
          <NonFinite app={app} details={details} />
          <Origin app={app} details={details} />
          {app.plugins.map(({ Lead }, at) => Lead && <Lead key={at} details={details} />)}
          {details.failure && <pre class="error">{details.failure}</pre>}
          {app.options.values &&
            app.plugins.map(
              ({ ValueControls }, at) =>
                ValueControls && <ValueControls key={at} details={details} />,
            )}
        </>
      )}
      {valued && !valued.failure && <Value app={app} details={valued} />}
      {details ? (
        <>
          <Record app={app} details={details} />
          {app.plugins.map(({ Section }, at) => Section && <Section key={at} details={details} />)}
        </>
      ) : (
        node?.scope && <Facts rows={totals(app, node)} />
      )}
      {!place && <Help />}
    </div>
  );
}

/**
 * Python that gives the tensor, or the record if there is none. Parameters and modules go through
 * their tables, where no label can shadow their address.
 */
function tensorExpression(app: App, { place, param, call, module, failure }: Details): string {
  if (param)
    return `${app.expression(place.key, param.kind === "parameter" ? ".params" : ".buffers")}.value`;
  if (call && !call.outputs?.length) return app.expression(module?.address ?? "", ".modules");
  return app.expression(place.key) + (failure ? "" : ".out");
}

/** Only a kernel sends previews, beside the nodes of each scope. */
function previewOf(app: App): Preview | undefined {
  const [shape, place] = [app.selectedShape.value, app.selection.value];
  if (!app.selectedNode.value || place?.kind === "param") return undefined;
  const scope: (Scope & { previews?: Record<string, Preview> }) | undefined = app.open.value.get(
    shape?.parent?.node.scope ?? "",
  );
  return scope?.previews?.[shape?.node.key ?? ""];
}

function Value({ app, details }: { app: App; details: Details }) {
  const { values, Value: Substitute } = app.options;
  if (!values) return Substitute ? <Substitute details={details} /> : null;
  const { place, param, call } = details;
  const preview = previewOf(app);
  // A module's value is its first output, as for `log[address]`.
  const index = call ? call.outputs?.[0] : place.kind === "call" ? preview?.op : place.index;
  if (index === undefined) return null;
  const own: ShownValue = {
    source: app.source.value,
    target: { kind: param ? "param" : "op", index },
    expression: tensorExpression(app, details),
  };
  const shown = app.plugins.reduce((shown, plugin) => plugin.value?.(shown) ?? shown, own);
  return (
    <div class="value">
      <ArrayViewer {...shown} app={app} preview={preview?.op === index ? preview : undefined} />
    </div>
  );
}

function Help() {
  return (
    <div class="help muted">
      <h3>Getting around</h3>
      <Facts
        rows={[
          ["Click", "inspect an op or a module"],
          ["Double click", "open or close a box"],
          ["Drag, scroll", "pan and zoom"],
          ["Arrow keys", "follow the edges"],
          ["A ring", "a long edge; select to see it"],
        ]}
      />
    </div>
  );
}
