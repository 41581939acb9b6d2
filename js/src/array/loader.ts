/**
 * Fetches what the view wants now. Only a few requests are ever with the kernel, which cannot take
 * one back; the rest wait here, so those that a moving slider has made stale are never sent.
 */

import { signal } from "@preact/signals";
import type { Reply, Request, Source } from "../sources/source";

export const IN_FLIGHT = 3;
const CACHE_BYTES = 32 << 20;
const ENTRY_BYTES = 8 << 10;

export type Answer = Reply | Error;

const weight = (answer: Answer) =>
  ENTRY_BYTES +
  (answer instanceof Error ? 0 : answer.buffers.reduce((sum, part) => sum + part.byteLength, 0));

export class Loader {
  /** In order of last use. */
  private readonly cache = new Map<string, Answer>();
  private readonly sent = new Set<string>();
  private readonly arrivals = signal(0);
  private readonly life = new AbortController();
  private wanted = new Map<string, Request>();
  private bytes = 0;

  constructor(
    readonly source: Source,
    private readonly maxBytes = CACHE_BYTES,
  ) {}

  /** The answer, if it is here. Whatever calls this is run again when one arrives. */
  get(request: Request): Answer | undefined {
    this.arrivals.value;
    return this.cache.get(JSON.stringify(request));
  }

  /** Replaces all that was wanted before. The most urgent request comes first. */
  want(requests: Request[]): void {
    this.wanted = new Map(requests.map((request) => [JSON.stringify(request), request]));
    for (const key of this.wanted.keys()) {
      const answer = this.cache.get(key);
      if (answer && this.cache.delete(key)) this.cache.set(key, answer);
    }
    this.send();
  }

  /** Sends all of these at once, so that none waits for the answer to another. */
  prefetch(requests: Request[]): void {
    for (const request of requests) this.ask(JSON.stringify(request), request);
  }

  dispose(): void {
    this.life.abort();
  }

  private send(): void {
    for (const [key, request] of this.wanted) {
      if (this.sent.size >= IN_FLIGHT || this.life.signal.aborted) return;
      if (!this.cache.has(key) && !this.sent.has(key)) this.ask(key, request);
    }
  }

  private ask(key: string, request: Request): void {
    this.sent.add(key);
    this.source
      .request(request, this.life.signal)
      .catch((error) => (error instanceof Error ? error : new Error(String(error))))
      .then((answer) => this.receive(key, answer));
  }

  private receive(key: string, answer: Answer): void {
    this.sent.delete(key);
    this.cache.set(key, answer);
    this.bytes += weight(answer);
    for (const [old, held] of this.cache) {
      // What is on screen stays, or it would be fetched again at once. A failure is not remembered.
      if (this.wanted.has(old) || (this.bytes <= this.maxBytes && !(held instanceof Error)))
        continue;
      this.cache.delete(old);
      this.bytes -= weight(held);
    }
    this.arrivals.value++;
    this.send();
  }
}
