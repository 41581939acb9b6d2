import { expect, test } from "vitest";
import type { Entry } from "../generated/questions/compare/view/graphs";
import { markOf, marksOf, reverse } from "./marks";

const added: Entry = {
  section: "computation",
  kind: "added",
  subject: "",
  detail: "",
  before: [],
  after: [1, 2],
};
const view = { entries: [added], diverging: [3], partners: [0, -1, -1, 1] };

test("a box is added only when all of it is", () => {
  const marks = marksOf(view, "after");
  expect(markOf(marks, 1, 3)).toBe("added");
  expect(markOf(marks, 0, 3)).toBe("changed");
  expect(markOf(marks, 0, 1)).toBe("matched");
});

test("a divergence marks its partner in the other run", () => {
  expect(markOf(marksOf(view, "before"), 0, 2)).toBe("values differ");
  expect(markOf(marksOf(view, "before"), 3, 4)).toBe("matched");
  expect(reverse(view.partners)).toEqual([0, 3]);
});
