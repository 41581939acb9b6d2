/** The frame of the explorer: toolbar, graph, side bar and the lines that report its state. */

import { useSignal, useSignalEffect } from "@preact/signals";
import { ArrayViewer } from "../array/ArrayViewer";
import { Canvas } from "../graph/Canvas";
import { placeOf, type Shape } from "../graph/drawing";
import { Inspector } from "../inspector/Inspector";
import { Unnamed } from "../inspector/Unnamed";
import { OpSet } from "./opset";
import { listed, overlaysOf } from "./overlays";
import type { App } from "./state";
import { Toolbar } from "./Toolbar";

const KERNEL = {
  ready: "",
  busy: "Kernel busy: waiting for it to answer",
  gone: "Kernel gone: run the cell again",
};
const BARE_TENSOR = { kind: "op", index: 0 } as const;

export function Shell({ app }: { app: App }) {
  useSignalEffect(() => {
    // An overlay's data belongs to one source, so another source loads it again.
    const [name] = [app.overlay.value, app.source.value];
    const overlay = overlaysOf(app).find((each) => each.name === name);
    if (overlay?.load) queueMicrotask(() => overlay.load?.().catch(app.report));
  });
  const height = app.synced<number>("height").value ?? app.options.height ?? 620;
  const tensor = app.synced<string>("tensor").value;
  const freed = !!app.synced("freed").value;
  const status = app.options.kernel?.status.value ?? "ready";
  return (
    // biome-ignore lint/a11y/noStaticElementInteractions: the key comes from a control inside.
    <div
      class="explorer"
      onKeyDown={({ key }) => {
        if (key === "Escape") app.focus.value = undefined;
      }}
      data-theme={app.dark.value ? "dark" : "light"}
      style={{ height: typeof height === "number" ? `${height}px` : height }}
    >
      {tensor ? (
        <div class="bare">
          <Unnamed app={app} noun="tensor" />
          <ArrayViewer
            source={app.source.value}
            target={BARE_TENSOR}
            expression={app.root.value}
            app={app}
            fill
          />
        </div>
      ) : (
        <>
          <Toolbar app={app} />
          {freed && (
            <p class="freed" role="status">
              This trace is no longer in memory, so only what is drawn remains. To keep one, hold it
              in a variable or open it with tl.explore.
            </p>
          )}
          {app.plugins.map(({ Banner }, index) => Banner && <Banner key={index} />)}
          <div class="panes">
            <div class="trail">
              <Breadcrumbs app={app} />
              <Cone app={app} name="Upstream" />
              <Cone app={app} name="Downstream" />
            </div>
            <div class="stage">
              <Canvas app={app} />
              <Notices app={app} />
            </div>
            <SideBar app={app} />
          </div>
        </>
      )}
      <output class={`kernel ${status}`}>{KERNEL[status]}</output>
    </div>
  );
}

function Breadcrumbs({ app }: { app: App }) {
  const trail: Shape[] = [];
  for (let shape = app.selectedShape.value; shape?.parent; shape = shape.parent)
    trail.unshift(shape);
  const home = () => {
    app.pick(undefined);
    app.fit();
  };
  return (
    <nav class="breadcrumbs" aria-label="Breadcrumbs">
      <button type="button" onClick={home}>
        {app.overview.value?.name}
      </button>
      {trail.map(({ node }) => (
        <button type="button" key={node.key} onClick={() => app.select(placeOf(node))}>
          {node.title}
        </button>
      ))}
    </nav>
  );
}

/** Dims all that does not feed the selection, or is not fed by it. */
function Cone({ app, name }: { app: App; name: "Upstream" | "Downstream" }) {
  if (!app.selection.value) return null;
  const { key, start, stop } = app.selection.value;
  const title = `${name} of ${key}`;
  const active = app.focus.value?.title === title;
  const toggle = async () => {
    const request = { type: "graph_cone", start, stop, upstream: name === "Upstream" };
    const [bits] = active ? [] : (await app.source.peek().request(request)).buffers;
    app.focus.value = bits && { ops: OpSet.fromBits(bits), title, mode: "dim" };
  };
  return (
    <button type="button" aria-pressed={active} onClick={() => toggle().catch(app.report)}>
      {name}
    </button>
  );
}

function Notices({ app }: { app: App }) {
  const { focus, message } = app;
  const notice = (text: string, clear: () => void) => (
    <div class="notice" role="status">
      {text}
      <button type="button" class="link" aria-label="Clear" onClick={clear}>
        ✕
      </button>
    </div>
  );
  return (
    <div class="notices">
      {focus.value &&
        notice(focus.value.title, () => {
          focus.value = undefined;
        })}
      {message.value &&
        notice(message.value, () => {
          message.value = "";
        })}
    </div>
  );
}

function SideBar({ app }: { app: App }) {
  const width = useSignal<number>();
  const panels = app.plugins.flatMap(({ panels }) => listed(panels));
  const View = panels.find(({ name }) => name === app.panel.value)?.View;
  if (!app.panel.value) return null;
  const resize = (event: PointerEvent) => {
    const handle = event.currentTarget as HTMLElement;
    if (event.type === "pointerdown") handle.setPointerCapture(event.pointerId);
    const right = handle.parentElement?.getBoundingClientRect().right ?? 0;
    if (handle.hasPointerCapture(event.pointerId)) width.value = right - event.clientX;
  };
  return (
    <aside class="side" style={{ "--side": width.value && `${width.value}px` }}>
      <div class="handle" onPointerDown={resize} onPointerMove={resize} />
      {panels.length > 0 && (
        <div role="tablist">
          {["Inspector", ...panels.map(({ name }) => name)].map((name) => (
            <button
              type="button"
              role="tab"
              key={name}
              aria-selected={name === app.panel.value}
              onClick={() => {
                app.panel.value = name;
              }}
            >
              {name}
            </button>
          ))}
        </div>
      )}
      <div class="panel">{View ? <View /> : <Inspector app={app} />}</div>
    </aside>
  );
}
