import type { AnyModel } from "@anywidget/types";
import { afterEach, expect, test, vi } from "vitest";
import { afterRendering, KernelSource } from "./kernel";

type Listener = (...values: unknown[]) => void;
const SCOPE = { type: "graph_scope", scope: "1" };

function comm() {
  const [sent, lifetime] = [[] as { id: string }[], new AbortController()];
  let listeners: [string, Listener][] = [];
  const model = {
    get: (name: string) => name,
    send: ({ batch }: { batch: { id: string }[] }) => sent.push(...batch),
    on: (event: string, listener: Listener) => listeners.push([event, listener]),
    off(_: string, listener: Listener) {
      listeners = listeners.filter(([, other]) => other !== listener);
    },
  };
  const emit = (event: string, ...values: unknown[]) => {
    for (const [name, listener] of listeners) if (name === event) listener(...values);
  };
  const reply = async (at: number, fields: object) => {
    await new Promise<void>(afterRendering);
    emit("msg:custom", { batch: [{ ...sent[at], ...fields }] }, []);
  };
  const view = () => new KernelSource(model as unknown as AnyModel, lifetime.signal);
  return { sent, emit, reply, view, lifetime, listening: () => listeners.length };
}

afterEach(() => vi.useRealTimers());

test("each view takes its own replies, in any order", async () => {
  const { view, reply } = comm();
  const [first, second] = [view().request(SCOPE), view().request(SCOPE)];
  await reply(1, { result: "second" });
  await reply(0, { error: "no scope" });
  await expect(first).rejects.toThrow("no scope");
  expect((await second).result).toBe("second");
});

test("the first picture needs no kernel", async () => {
  const { view, sent } = comm();
  expect((await view().request({ type: "graph_overview" })).result).toBe("opening");
  expect(sent).toEqual([]);
});

test("a slow kernel is busy, and its answer is still taken", async () => {
  vi.useFakeTimers();
  const { view, reply } = comm();
  const source = view();
  const answer = source.request(SCOPE);
  vi.advanceTimersByTime(3_600_000);
  expect(source.status.value).toBe("busy");
  await reply(0, { result: 1 });
  expect([(await answer).result, source.status.value]).toEqual([1, "ready"]);
});

test("a lost kernel fails what waits and what comes later", async () => {
  const { view, emit, sent } = comm();
  const source = view();
  const waiting = source.request(SCOPE);
  await new Promise<void>(afterRendering);
  emit("comm_live_update");
  await expect(waiting).rejects.toThrow("gone");
  await expect(source.request(SCOPE)).rejects.toThrow("gone");
  expect(sent).toHaveLength(1);
});

test("a kernel that was shut down is gone at the first request", async () => {
  const { view, sent } = comm();
  const source = view();
  Object.freeze(sent);
  await expect(source.request(SCOPE)).rejects.toThrow("gone");
  expect(source.status.value).toBe("gone");
});

test("a view that ends stops listening", () => {
  const { view, lifetime, listening } = comm();
  view();
  expect(listening()).toBeGreaterThan(0);
  lifetime.abort();
  expect(listening()).toBe(0);
});
