/** The explorer, or the picture of a run, as an anywidget. */

import type { AnyModel, RenderProps } from "@anywidget/types";
import { effect, type Signal } from "@preact/signals";
import { mount } from "./app/mount";
import { mountLiveChart } from "./run/mount";
import { afterRendering, KernelSource } from "./sources/kernel";

function render({ model, el }: RenderProps): () => void {
  // anywidget 0.9 passes no signal of its own, but every version calls what `render` returns.
  const ending = new AbortController();
  const lifetime = ending.signal;
  (model.get("is_run") ? mountLiveChart : mountExplorer)(el, model, lifetime);
  // A saved notebook has a stand-in for the widget. It is not needed while this lives.
  const style = document.head.appendChild(document.createElement("style"));
  style.textContent = `.${CSS.escape(model.get("reminder"))} { display: none }`;
  lifetime.addEventListener("abort", () => style.remove());
  return () => ending.abort();
}

function mountExplorer(el: HTMLElement, model: AnyModel, lifetime: AbortSignal): void {
  const source = new KernelSource(model, lifetime);

  function sync(name: string, value: Signal<unknown>): void {
    const pull = () => {
      value.value = model.get(name);
    };
    pull();
    model.on(`change:${name}`, pull);
    const stop = effect(() => {
      if (value.value === model.get(name)) return;
      model.set(name, value.value);
      const save = () => source.status.peek() !== "gone" && model.save_changes();
      // The kernel takes messages in order, and the user is waiting for what was selected.
      if (name === "selected") queueMicrotask(() => afterRendering(save));
      else save();
    });
    lifetime.addEventListener("abort", () => {
      stop();
      model.off(`change:${name}`, pull);
    });
  }

  const app = mount(el, source, { values: true, kernel: { status: source.status, sync } });
  lifetime.addEventListener("abort", () => app.dispose());
}

export default { render };
