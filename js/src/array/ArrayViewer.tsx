/** Shows one tensor of any rank and size, asking its source only for what is on screen. */

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import type { ShownValue } from "../app/feature";
import type { ArrayInfo, Aspect } from "../generated/explorer/array_schema";
import { Copy } from "../inspector/parts";
import { Roles, Sliders } from "./Axes";
import css from "./array.css";
import { FIT } from "./geometry";
import { Heatmap } from "./Heatmap";
import { Model } from "./model";
import { Summary } from "./Summary";
import { PAGE, subscript } from "./slicing";

export const arrayCss: string = css;

const NAMES: Record<Aspect, string> = {
  value: "Value",
  phase: "Phase",
  gradient: "Gradient",
  gradient_phase: "Gradient phase",
  attention: "Attention",
};

interface Props extends ShownValue {
  dark?: boolean;
  /** Takes the whole height of its parent. */
  fill?: boolean;
}

interface Opened {
  info?: ArrayInfo;
  model?: Model;
  error?: string;
}

export function ArrayViewer({ source, target, expression, dark = false, fill = false }: Props) {
  const [aspect, setAspect] = useState<Aspect>("value");
  const [patches, setPatches] = useState<number | null>(null);
  const [opened, setOpened] = useState<Opened>();
  const [large, setLarge] = useState(false);
  const previous = useRef<Model | undefined>(undefined);
  const element = useRef<HTMLDivElement>(null);
  const { kind, index } = target;

  useLayoutEffect(() => {
    const life = new AbortController();
    const target = { kind, index };
    setOpened(undefined);
    const request = { type: "array_info", target, aspect, patches };
    source.request<ArrayInfo>(request, life.signal).then(
      ({ result: info }) => {
        if (life.signal.aborted) return;
        const model = info.missing ? undefined : new Model(source, target, info, previous.current);
        life.signal.addEventListener("abort", () => model?.dispose());
        previous.current = model ?? previous.current;
        // Patches are a guess about one kind of tensor, which ends with the first that has none.
        if (model && info.patches === null) setPatches(null);
        setOpened({ info, model });
      },
      (error: Error) => life.signal.aborted || setOpened({ error: error.message }),
    );
    return () => life.abort();
  }, [source, kind, index, aspect, patches]);

  // The top layer is the only way out of a notebook cell, which clips what it holds.
  useLayoutEffect(() => {
    if (large) element.current?.showPopover();
  }, [large]);

  const { info, model, error } = opened ?? {};
  useLayoutEffect(() => {
    if (model) model.dark.value = dark;
  }, [model, dark]);

  const complex = info?.aspects.includes("phase");
  return (
    <section
      ref={element}
      class={`array-viewer ${fill || large ? "array-fill" : ""}`}
      aria-label="Tensor"
      popover={large ? "auto" : undefined}
      onToggle={(event) => event.newState === "closed" && setLarge(false)}
      onKeyDown={(event) => large && event.stopPropagation()}
    >
      <div class="array-row array-wrap array-bar">
        {info &&
          info.aspects.length > 1 &&
          info.aspects.map((name) => (
            <button
              key={name}
              type="button"
              aria-pressed={name === info.aspect}
              onClick={() => setAspect(name)}
            >
              {complex && name === "value" ? "Magnitude" : NAMES[name]}
            </button>
          ))}
        {model && (fill || large || model.info.aspects.length === 1) && (
          <code class="muted">
            {model.info.dtype}[{model.info.shape.join(", ")}]
          </code>
        )}
        {(model || large) && (
          <button type="button" class="array-end" onClick={() => setLarge(!large)}>
            {large ? "Close" : "Enlarge"}
          </button>
        )}
      </div>
      {!opened && <p class="muted">Loading…</p>}
      {error && <p class="error">{error}</p>}
      {info?.missing && <p class="muted array-missing">Nothing to show: {info.missing}.</p>}
      {model && (
        <div class="array-body" key={model}>
          <div class="array-picture">
            <Sliders model={model} />
            <Notes model={model} />
            <Heatmap model={model} fill={fill || large} />
          </div>
          <div class="array-side">
            <Moves model={model} />
            <Roles model={model} onPatches={setPatches} />
            <Summary model={model} />
            <Slice model={model} expression={expression} />
          </div>
        </div>
      )}
    </section>
  );
}

/** All that makes the picture differ from the tensor. */
function Notes({ model }: { model: Model }) {
  const { shape, roles } = model.slicing.value;
  const facets = model.geometry.value?.facets ?? [0, 0];
  const total = shape[roles.indexOf("grid")] ?? 0;
  const page = `shown ${facets[1] - facets[0]} of ${total}: ${facets[0]} to ${facets[1] - 1}`;
  const notes = [...model.info.notes, ...(total > PAGE ? [page] : [])];
  const geometry = model.geometry.value;
  const group = [geometry?.y, geometry?.x].map((track) =>
    Math.min(track?.step ?? 1, track?.cells ?? 1),
  );
  const shows = roles.includes("rgb") ? "the middle of its span" : "its most extreme cell";
  const idle = group.some((size) => size > 1)
    ? `Pooled ${group.join(" × ")}: each group shows ${shows}`
    : "Hover for values. Click, then scroll, to zoom.";
  return (
    <div>
      {notes.length > 0 && <p class="array-note">{notes.join(" · ")}</p>}
      {model.error.value && <p class="error">{model.error.value.message}</p>}
      <p class={model.message.value ? "array-status" : "array-status muted"}>
        {model.message.value || idle}
      </p>
    </div>
  );
}

function Moves({ model }: { model: Model }) {
  const button = (text: string, title: string, onClick: () => unknown) => (
    <button type="button" title={title} onClick={onClick}>
      {text}
    </button>
  );
  return (
    <div class="array-row array-wrap">
      {button("−", "Zoom out", () => model.move(0.5))}
      {button("+", "Zoom in", () => model.move(2))}
      {button("Fit", "Show the whole slice", () => {
        model.camera.value = FIT;
      })}
      <span class="muted array-end">Go to</span>
      {button("min", "The least value of the tensor", () => model.jump("min"))}
      {button("max", "The greatest value of the tensor", () => model.jump("max"))}
      {button("non-finite", "The first NaN or infinity of the tensor", () =>
        model.jump("nonfinite"),
      )}
    </div>
  );
}

function Slice({ model, expression }: { model: Model; expression: string }) {
  const { aspect, accessor } = model.info;
  const geometry = model.geometry.value;
  const member = aspect === "attention" ? ".attention_pattern()" : ".grad";
  const plain = aspect === "value" || aspect === "phase";
  const tensor = plain ? expression : expression.replace(/\.(out|value)$/, member);
  const cut = geometry ? subscript(geometry.slicing, geometry.onScreen()) : "";
  return (
    <div class="array-slice">
      <Copy text={`${tensor}${accessor}${cut}${aspect.endsWith("phase") ? ".angle()" : ""}`} />
    </div>
  );
}
