/** The facts about an op, a module call or a parameter, with links to the records around it. */

import { bytes, count, nonfiniteText, shape } from "../app/format";
import { amountOf, FORMATS, metricsOf } from "../app/metrics";
import type { App } from "../app/state";
import type { Details, Node } from "../generated/graph/schema";
import type { Arg, OpRecord, ParamRecord } from "../generated/records/schema";
import { type Fact, Facts } from "./parts";

interface Props {
  app: App;
  details: Details;
}

/** Shape, dtype and device. The device is left out when it is the CPU. */
export const tensorText = (record: Pick<OpRecord, "shape" | "dtype" | "device">) =>
  [shape(record.shape), record.dtype, record.device !== "cpu" && record.device]
    .filter(Boolean)
    .join(" · ");

const shard = (placements?: string) => placements && `${placements}; this is the local shard`;

function Link({ app, to, text }: { app: App; to: string | number; text?: string }) {
  return (
    <button type="button" class="link" onClick={() => app.select(to)}>
      {text ?? to}
    </button>
  );
}

function OpLinks({ app, details, ops }: Props & { ops: number[] }) {
  return (
    <span class="links">
      {ops.map((op, at) => (
        <Link key={at} app={app} to={op} text={details.labels?.[op]} />
      ))}
    </span>
  );
}

function ParamLink({ app, param }: { app: App; param: ParamRecord }) {
  return (
    <>
      <Link app={app} to={param.address} /> <span class="muted">{tensorText(param)}</span>
    </>
  );
}

function Argument({ app, details, arg }: Props & { arg: Arg }) {
  const param = details.params?.[arg.param ?? -1];
  const [shape, dtype, device] = (!param && details.operands?.[arg.op ?? -1]) || [];
  const writes = arg.writes?.map(({ op }) => op) ?? [];
  return (
    <>
      {param && <ParamLink app={app} param={param} />}
      {param && arg.op != null && " as written by "}
      {arg.op != null && <OpLinks app={app} details={details} ops={[arg.op]} />}
      {dtype && <span class="muted"> {tensorText({ shape, dtype, device })}</span>}
      {arg.text != null && <code>{arg.text}</code>}
      {writes.length > 0 && (
        <div>
          changed in place by <OpLinks app={app} details={details} ops={writes} />
        </div>
      )}
    </>
  );
}

/** The card counts what a module holds, and the graph what its ops read. Here the two meet. */
function parameters({ params = 0, held_params }: Node) {
  const held = held_params ?? params;
  const gap = Math.abs(held - params).toLocaleString("en");
  const why =
    held > params
      ? `${gap} of them were not read here, as when a module is not called`
      : `its ops also read ${gap} that it does not hold`;
  return [held.toLocaleString("en"), held !== params && <span class="muted">; {why}</span>];
}

/** What a box adds up to. */
export function totals(app: App, node: Node): Fact[] {
  if (app.overview.value?.lacks_totals) return [["Totals", "waiting for the kernel"]];
  const partial = !!node.uncounted && (
    <span class="muted"> + {count(node.uncounted)} ops with no formula</span>
  );
  const summed = metricsOf(app.overview.value).filter(({ summed }) => summed);
  return [
    ["Ops", (node.stop - node.start).toLocaleString("en")],
    ["Parameters", parameters(node)],
    ...summed.map((metric): Fact => {
      const amount = amountOf(metric, node);
      if (amount === null) return [metric.title, "unknown"];
      return [metric.title, [FORMATS[metric.unit](amount), metric.key === "flops" && partial]];
    }),
  ];
}

/** What a profile measured for one op. */
const costs = (app: App, op: OpRecord): Fact[] =>
  metricsOf(app.overview.value).flatMap((metric): Fact[] => {
    if (metric.needs !== "profile") return [];
    const amount = op[metric.key];
    return [[metric.title, amount == null ? "unknown" : FORMATS[metric.unit](amount)]];
  });

export function NonFinite({ app, details }: Props) {
  const found = details.op?.nonfinite;
  if (!found) return null;
  const { origins = [] } = found;
  const harmful = app.selectedShape.value?.node.health === "bad";
  return (
    <p class={harmful ? "verdict nonfinite" : "verdict unchecked"}>
      {nonfiniteText(found)}
      {found.first.length > 0 && `, first at [${found.first.join(", ")}]`}:{" "}
      {!origins.length ? (
        "an intended mask"
      ) : origins.includes(details.place.index) ? (
        "began here"
      ) : (
        <>
          from <OpLinks app={app} details={details} ops={origins.slice(0, 8)} />
        </>
      )}
    </p>
  );
}

/** Why an op went wrong, if that is known, and its line of code. */
export function Origin({ app, details }: Props) {
  const { reason, source, args } = details.op ?? {};
  const operand = args?.[reason?.operand ?? -1];
  const cell = reason?.cell?.length ? `[${reason.cell.join(", ")}]` : "";
  const name =
    details.params?.[operand?.param ?? -1]?.address ?? details.labels?.[operand?.op ?? -1];
  return (
    <>
      {reason && (
        <p class="cause">
          <b>Cause:</b> {reason.text}.{" "}
          {reason.evidence &&
            operand &&
            (name ? (
              <Link app={app} to={name} text={name + cell} />
            ) : (
              `Argument ${operand.name}`
            ))}{" "}
          {reason.evidence}
        </p>
      )}
      {source && (
        <div class="source">
          <div class="muted" title={source.file}>
            {source.file.split(/[\\/]/).at(-1)}:{source.line} in {source.function}
          </div>
          {source.text && <pre>{source.text}</pre>}
        </div>
      )}
    </>
  );
}

export function Record({ app, details }: Props) {
  const { op, call, param, module, module_key, related = [], omitted } = details;
  const links = related.length > 0 && <OpLinks app={app} details={details} ops={related} />;
  const node = app.selectedNode.value;
  const operand = (position?: number | null) => {
    const arg = op?.args?.[position ?? -1];
    return arg && <Argument app={app} details={details} arg={{ ...arg, writes: [] }} />;
  };
  let listed: Fact[] = [];
  let facts: Fact[] = [];
  if (op) {
    listed = (op.args ?? []).map((arg) => [
      arg.name,
      <Argument key={arg.name} {...{ app, details, arg }} />,
    ]);
    facts = [
      ["Module", module_key && <Link app={app} to={module_key} />],
      ["Read by", links],
      ["Writes into", operand(op.mutates)],
      [
        op.returns_operand ? "Returns" : "View of",
        op.aliases !== op.mutates && operand(op.aliases),
      ],
      ["Intervention", op.intervention],
      ["Autograd function", op.autograd_function],
      ["Placements", shard(op.placements)],
      ["Collective", op.collective && "communicates with other ranks"],
      ["Layout", op.layout],
      ["Size", op.shape && bytes(op.nbytes ?? 0)],
      ["FLOPs", !op.kind && (op.flops == null ? "no formula" : count(op.flops))],
      ...costs(app, op),
      [
        "Non-finite",
        !details.failure && (op.check ?? "unchecked") === "unchecked" && "not checked",
      ],
    ];
  } else if (call) {
    listed = Object.values(details.params ?? {}).map((param) => [
      param.kind,
      <ParamLink key={param.address} app={app} param={param} />,
    ]);
    facts = [
      ["Returns", links],
      ...(node ? totals(app, node) : []),
      ["Mode", module?.training ? "training" : "eval"],
      ["Also named", module?.aliases?.join(", ")],
    ];
  } else if (param) {
    facts = [
      ["Read by", links],
      ["Size", bytes(param.nbytes ?? 0)],
      ["Trainable", param.requires_grad ? "yes" : "no"],
      ["Tied to", param.aliases?.join(", ")],
      ["Placements", shard(param.placements)],
    ];
  }
  return (
    <>
      {listed.length > 0 && <h3>{op ? "Arguments" : "Parameters"}</h3>}
      <Facts rows={listed} />
      <h3>Record</h3>
      <Facts rows={facts} />
      {!!omitted && (
        <p class="muted">{omitted.toLocaleString("en")} more entries are not listed.</p>
      )}
    </>
  );
}
