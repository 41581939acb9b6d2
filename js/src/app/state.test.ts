import { expect, test } from "vitest";
import type { Place } from "../generated/graph/schema";
import { box, NESTED } from "../graph/fixtures";
import { EmbeddedSource, type Handlers } from "../sources/embedded";
import { App } from "./state";

const placeOf = (index: number): Place => ({
  kind: "op",
  index,
  key: `op_${index}`,
  start: index,
  stop: index + 1,
});
const reply = (result: unknown) => ({ result, buffers: [] });
const settle = () => new Promise((resolve) => setTimeout(resolve));
const keys = (app: App) => app.drawing.value?.shapes.slice(1).map(({ node }) => node.key);

async function open(handlers: Handlers = {}): Promise<App> {
  const facts = { name: "Net", status: "healthy", headline: "", ops: 4, has_gradients: false };
  const overview = { ...facts, root: box("0", 0, 4), scopes: [NESTED[0]], selected: null };
  const source = new EmbeddedSource(
    { overview, scopes: [NESTED[1]], document: null },
    {
      graph_find: ({ key }) => reply(placeOf(Number(String(key).at(-1)))),
      graph_details: ({ index }) => reply({ place: placeOf(Number(index)) }),
      ...handlers,
    },
  );
  const app = new App(source);
  await settle();
  return app;
}

test("selecting opens the way, and a saved view brings it back", async () => {
  const app = await open();
  expect(keys(app)).toEqual(["op_0", "box_1", "op_3"]);
  await app.select("op_2");
  expect(app.selectedNode.value?.key).toBe("op_2");
  const other = await open();
  await other.restore(app.view());
  expect(other.view()).toEqual(app.view());
  expect(keys(other)).toContain("op_2");
});

test("a hidden view shows while it is selected", async () => {
  const app = await open();
  app.hidePlumbing.value = true;
  await app.select("op_1");
  expect(keys(app)).toContain("op_1");
  await app.select("op_2");
  expect(keys(app)).not.toContain("op_1");
});

test("a late answer about an earlier selection is dropped", async () => {
  const answers: (() => void)[] = [];
  const app = await open({
    graph_details: ({ index }) =>
      new Promise((resolve) =>
        answers.push(() => resolve(reply({ place: placeOf(Number(index)) }))),
      ),
  });
  app.pick(placeOf(0));
  app.pick(placeOf(3));
  for (const answer of answers.reverse()) {
    answer();
    await settle();
  }
  expect(app.details.value?.place.key).toBe("op_3");
});

test("a box that cannot be fetched says why, and the rest goes on working", async () => {
  const app = await open({ graph_scope: () => Promise.reject(new Error("no such scope")) });
  await app.toggle(box("1", 1, 3));
  expect(app.message.value).toBe("no such scope");
  expect(await app.select("op_3")).toBe(true);
});

test("expressions are valid Python whatever the key holds", async () => {
  const app = await open();
  expect(app.expression("a'b")).toBe("…['a\\'b']");
  app.synced("root").value = "log";
  expect(app.expression("a'b\\", ".params")).toBe("log.params['a\\'b\\\\']");
});
