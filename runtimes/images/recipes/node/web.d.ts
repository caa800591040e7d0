// The globals that Node 20 shares with browsers, and that its types leave out. setup.sh adds WebAssembly.
type BufferSource = ArrayBufferView | ArrayBuffer;
type Performance = import('perf_hooks').Performance;
declare var Performance: { prototype: Performance; new (): Performance };
type Crypto = import('crypto').webcrypto.Crypto;
declare var Crypto: { prototype: Crypto; new (): Crypto };
type CryptoKey = import('crypto').webcrypto.CryptoKey;
declare var CryptoKey: { prototype: CryptoKey; new (): CryptoKey };
type SubtleCrypto = import('crypto').webcrypto.SubtleCrypto;
declare var SubtleCrypto: { prototype: SubtleCrypto; new (): SubtleCrypto };
interface CustomEvent<T = any> extends Event {
  readonly detail: T;
}
declare var CustomEvent: {
  prototype: CustomEvent;
  new <T>(type: string, options?: { detail?: T; bubbles?: boolean; cancelable?: boolean; composed?: boolean }): CustomEvent<T>;
};
