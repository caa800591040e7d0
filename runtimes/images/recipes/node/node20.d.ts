
// What Node 20 has, and TypeScript 4.9 does not know.
interface SearchableFromEnd<T, Self> {
  findLast<S extends T>(predicate: (value: T, index: number, array: Self) => value is S, thisArg?: any): S | undefined;
  findLast(predicate: (value: T, index: number, array: Self) => unknown, thisArg?: any): T | undefined;
  findLastIndex(predicate: (value: T, index: number, array: Self) => unknown, thisArg?: any): number;
}
interface ChangeableByCopy<T, Self> extends SearchableFromEnd<T, Self> {
  toReversed(): Self;
  toSorted(compare?: (a: T, b: T) => number): Self;
  with(index: number, value: T): Self;
}
interface Array<T> extends ChangeableByCopy<T, T[]> {
  toSpliced(start: number, deleteCount?: number, ...items: T[]): T[];
}
interface ReadonlyArray<T> extends ChangeableByCopy<T, T[]> {
  toSpliced(start: number, deleteCount?: number, ...items: T[]): T[];
}
interface Int8Array extends ChangeableByCopy<number, Int8Array> {}
interface Uint8Array extends ChangeableByCopy<number, Uint8Array> {}
interface Uint8ClampedArray extends ChangeableByCopy<number, Uint8ClampedArray> {}
interface Int16Array extends ChangeableByCopy<number, Int16Array> {}
interface Uint16Array extends ChangeableByCopy<number, Uint16Array> {}
interface Int32Array extends ChangeableByCopy<number, Int32Array> {}
interface Uint32Array extends ChangeableByCopy<number, Uint32Array> {}
interface Float32Array extends ChangeableByCopy<number, Float32Array> {}
interface Float64Array extends ChangeableByCopy<number, Float64Array> {}
interface BigInt64Array extends ChangeableByCopy<bigint, BigInt64Array> {}
interface BigUint64Array extends ChangeableByCopy<bigint, BigUint64Array> {}
interface String {
  isWellFormed(): boolean;
  toWellFormed(): string;
}
interface RegExp {
  readonly hasIndices: boolean;
  readonly unicodeSets: boolean;
}
interface ArrayBuffer {
  readonly maxByteLength: number;
  readonly resizable: boolean;
  resize(byteLength: number): void;
}
interface ArrayBufferConstructor {
  new (byteLength: number, options?: { maxByteLength?: number }): ArrayBuffer;
}
interface SharedArrayBuffer {
  readonly growable: boolean;
  readonly maxByteLength: number;
  grow(byteLength: number): void;
}
interface SharedArrayBufferConstructor {
  new (byteLength: number, options?: { maxByteLength?: number }): SharedArrayBuffer;
}
interface Atomics {
  waitAsync(array: Int32Array | BigInt64Array, index: number, value: number | bigint, timeout?: number):
    { async: false; value: 'not-equal' | 'timed-out' } | { async: true; value: Promise<'ok' | 'timed-out'> };
}
declare namespace Intl {
  function getCanonicalLocales(locales?: string | readonly string[]): string[];
  function supportedValuesOf(key: 'calendar' | 'collation' | 'currency' | 'numberingSystem' | 'timeZone' | 'unit'): string[];
}
