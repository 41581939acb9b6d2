/** Fetches scopes from one source, and keeps the most recently used. */

import type { Node, Overview, Scope } from "../generated/graph/schema";
import type { Source } from "../sources/source";

const MAX_CACHED = 400;
// Enough requests at once to hide the round trip, and few enough to stop near a budget.
const BATCH = 8;

export class Scopes {
  private readonly cache: Map<string, Scope>;

  constructor(
    private readonly source: Source,
    readonly overview: Overview,
  ) {
    this.cache = new Map(overview.scopes.map((scope) => [scope.id, scope]));
  }

  /** The scopes, by id, of the boxes that are `wanted` and lie in such boxes; outermost first. */
  async open(wanted: (box: Node) => boolean, maxNodes = Infinity): Promise<Map<string, Scope>> {
    const open = new Map<string, Scope>();
    const queue = [this.overview.root];
    let nodes = 0;
    while (queue.length && nodes < maxNodes) {
      for (const scope of await Promise.all(queue.splice(0, BATCH).map((box) => this.get(box)))) {
        nodes += scope.nodes.length;
        if (nodes > maxNodes) break;
        open.set(scope.id, scope);
        queue.push(...scope.nodes.filter((node) => node.scope && wanted(node)));
      }
    }
    return open;
  }

  private async get({ scope: id = "" }: Node): Promise<Scope> {
    const scope =
      this.cache.get(id) ??
      (await this.source.request<Scope>({ type: "graph_scope", scope: id })).result;
    // A map keeps the order of insertion, so its first key is the least recently used.
    this.cache.delete(id);
    this.cache.set(id, scope);
    if (this.cache.size > MAX_CACHED) this.cache.delete(this.cache.keys().next().value as string);
    return scope;
  }
}
