/** A set of ops that can say quickly whether a node, which is a run of ops, holds any of them. */
export class OpSet {
  private constructor(private readonly sorted: Int32Array) {}

  static of(indexes: Iterable<number>): OpSet {
    return new OpSet(Int32Array.from(indexes).sort());
  }

  /** From one bit for each op, least significant first. */
  static fromBits(bits: DataView): OpSet {
    const all = Int32Array.from({ length: bits.byteLength * 8 }, (_, index) => index);
    return new OpSet(all.filter((index) => (bits.getUint8(index >> 3) >> (index & 7)) & 1));
  }

  get size(): number {
    return this.sorted.length;
  }

  /** Whether any op from `start` up to `stop` is in the set. */
  has(start: number, stop = start + 1): boolean {
    let [low, high] = [0, this.sorted.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if ((this.sorted[middle] as number) < start) low = middle + 1;
      else high = middle;
    }
    return (this.sorted[low] ?? stop) < stop;
  }
}
