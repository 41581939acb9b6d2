/** A source that asks the kernel, over the widget's comm. */

import type { AnyModel } from "@anywidget/types";
import { signal } from "@preact/signals";
import type { Reply, Request, Source } from "./source";

export type KernelStatus = "ready" | "busy" | "gone";

// Replies wait behind a running cell for as long as it takes, so slowness is a state, not an error.
const BUSY_AFTER_MS = 700;
const GONE = "The kernel is gone. Run the cell again to go on exploring.";

interface Waiting {
  resolve(reply: Reply): void;
  reject(error: unknown): void;
}

interface Answer {
  id: string;
  result?: unknown;
  error?: string;
  /** How many of a batch's buffers are this answer's. */
  buffers: number;
}

/** Preact renders in a microtask, so after two a click has made all of its requests. */
export const afterRendering = (task: () => void) => queueMicrotask(() => queueMicrotask(task));

export class KernelSource implements Source {
  readonly status = signal<KernelStatus>("ready");
  private readonly waiting = new Map<string, Waiting>();
  private readonly unsent: { id: string; request: Request }[] = [];
  private timer?: number;

  constructor(
    private readonly model: AnyModel,
    lifetime: AbortSignal,
  ) {
    const lose = () => this.lose();
    const listeners = { "msg:custom": this.receive, comm_live_update: lose, "comm:close": lose };
    for (const [event, listener] of Object.entries(listeners)) {
      model.on(event, listener);
      lifetime.addEventListener("abort", () => model.off(event, listener));
    }
  }

  request<T>(request: Request, signal?: AbortSignal): Promise<Reply<T>> {
    return new Promise((resolve, reject) => {
      signal?.throwIfAborted();
      // The first picture comes with the widget, so it shows while later cells are running.
      if (request.type === "graph_overview" && Object.keys(request).length === 1) {
        return resolve({ result: this.model.get("opening"), buffers: [] });
      }
      if (this.status.peek() === "gone") throw new Error(GONE);
      // Every view of a widget hears every reply, so ids must differ between views.
      const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
      this.waiting.set(id, { resolve: resolve as Waiting["resolve"], reject });
      signal?.addEventListener("abort", () => reject(signal.reason));
      this.watch();
      if (this.unsent.push({ id, request }) === 1) afterRendering(() => this.send());
    });
  }

  private send(): void {
    try {
      this.model.send({ batch: this.unsent.splice(0) });
    } catch {
      // This is the only sign of a kernel that was shut down rather than restarted.
      this.lose();
    }
  }

  private readonly receive = ({ batch = [] }: { batch?: Answer[] }, buffers: DataView[] = []) => {
    const rest = [...buffers];
    for (const { id, result, error, buffers: count } of batch) {
      const [waiting, own] = [this.waiting.get(id), rest.splice(0, count)];
      if (!waiting) continue;
      this.waiting.delete(id);
      if (error === undefined) waiting.resolve({ result, buffers: own });
      else waiting.reject(new Error(error));
      this.settle("ready");
      this.watch();
    }
  };

  private watch(): void {
    if (!this.waiting.size) return;
    this.timer ??= setTimeout(() => this.settle("busy"), BUSY_AFTER_MS);
  }

  private settle(status: KernelStatus): void {
    clearTimeout(this.timer);
    this.timer = undefined;
    this.status.value = status;
  }

  private lose(): void {
    this.settle("gone");
    for (const { reject } of this.waiting.values()) reject(new Error(GONE));
    this.waiting.clear();
  }
}
