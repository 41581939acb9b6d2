import { expect, test } from "vitest";
import type { Reply, Source } from "../sources/source";
import { IN_FLIGHT, Loader } from "./loader";

const tile = (at: number) => ({ type: "array_tile", at });
const settle = () => new Promise((resolve) => setTimeout(resolve));

/** A kernel whose every answer takes a megabyte. It fails for negative positions. */
function kernel() {
  const asked: unknown[] = [];
  const source: Source = {
    async request<T>({ at }: Record<string, unknown>) {
      asked.push(at);
      if (Number(at) < 0) throw new Error("no such tile");
      return { result: at, buffers: [new DataView(new ArrayBuffer(1 << 20))] } as Reply<T>;
    },
  };
  return { asked, source };
}

test("a slider that outruns the kernel sends only its first positions and its last", async () => {
  const { asked, source } = kernel();
  const loader = new Loader(source);
  for (let at = 0; at < 100; at++) loader.want([tile(at)]);
  await settle();
  expect(asked).toEqual([...Array(IN_FLIGHT).keys(), 99]);
  expect(loader.get(tile(99))).toMatchObject({ result: 99 });
});

test("the cache forgets what was used longest ago, but never what is on screen", async () => {
  const { asked, source } = kernel();
  const loader = new Loader(source, 2.5 * 2 ** 20);
  for (const wanted of [[1], [2], [1], [3], [1], [2], [4, 5, 6, 7]]) {
    loader.want(wanted.map(tile));
    await settle();
  }
  expect(asked).toEqual([1, 2, 3, 2, 4, 5, 6, 7]);
  expect([1, 2, 3, 4, 5, 6, 7].filter((at) => loader.get(tile(at)))).toEqual([4, 5, 6, 7]);
});

test("a failure is shown, and tried again only after the view has left it", async () => {
  const { asked, source } = kernel();
  const loader = new Loader(source);
  for (const at of [-1, -1, 1, -1]) {
    loader.want([tile(at)]);
    await settle();
  }
  expect(asked).toEqual([-1, 1, -1]);
  expect(loader.get(tile(-1))).toEqual(new Error("no such tile"));
});

test("nothing more is sent once the viewer is gone", async () => {
  const { asked, source } = kernel();
  const loader = new Loader(source);
  loader.want([0, 1, 2, 3, 4, 5].map(tile));
  loader.dispose();
  await settle();
  expect(asked).toHaveLength(IN_FLIGHT);
});
