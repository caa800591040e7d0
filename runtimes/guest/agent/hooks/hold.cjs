// Holds Node just before it reads its script, then removes every sign of itself.
'use strict';

const option = `--require=${__filename}`;
const options = process.env.NODE_OPTIONS || '';
delete require.cache[__filename];

const threads = require('worker_threads');

// Makes the clocks that count from the process's start leave out the time before the job.
function leaveOut(heldMs) {
  const { performance, PerformanceEntry } = require('perf_hooks');
  const clock = Object.getPrototypeOf(performance);
  const adjust = (owner, name, change) => {
    const property = Object.getOwnPropertyDescriptor(owner, name);
    const part = property?.get ? 'get' : 'value';
    if (typeof property?.[part] !== 'function') return;
    const apply = (original, self, args) => change((...given) => Reflect.apply(original, self, given), args, self);
    Object.defineProperty(owner, name, { [part]: new Proxy(property[part], { apply }) });
  };
  const earlier = (read) => read() - heldMs;
  adjust(process, 'uptime', (read) => read() - heldMs / 1000);
  adjust(clock, 'now', earlier);
  adjust(clock, 'timeOrigin', (read) => read() + heldMs);
  adjust(Event.prototype, 'timeStamp', earlier);
  for (const name of ['duration', 'loopStart', 'loopExit']) {
    adjust(performance.nodeTiming, name, (read) => (read() < 0 ? read() : earlier(read)));
  }
  // Marks and measures take times from the program, so they are made on its clock. Other entries are Node's.
  const now = performance.now.bind(performance);
  adjust(clock, 'mark', (mark, args) => {
    const [name, options] = args;
    const usable = args.length > 0 && typeof (options ?? {}) === 'object';
    return usable ? mark(name, { ...options, startTime: options?.startTime ?? now() }) : mark(...args);
  });
  adjust(clock, 'measure', (measure, args) => {
    const [name, from, to] = args;
    const { start, end, duration } = Object(from);
    if (args.length === 0 || to !== undefined || end !== undefined) return measure(...args);
    if (start === undefined) return measure(name, from, now());
    return measure(name, duration === undefined ? { ...from, end: now() } : from);
  });
  const isNodes = (entry) => !['mark', 'measure', 'resource'].includes(entry.entryType);
  adjust(PerformanceEntry.prototype, 'startTime', (read, _, entry) => (isNodes(entry) ? earlier(read) : read()));
  adjust(clock, 'toJSON', (read) => ({ ...read(), timeOrigin: performance.timeOrigin }));
}

// Worker threads load this file too, by which time the option is gone.
if (options.startsWith(option)) {
  // Node would otherwise drop at process.exit what a pipe has not yet taken, in an image that is not ours.
  for (const stream of [process.stdout, process.stderr]) stream._handle?.setBlocking?.(true);
  const fs = require('fs');
  const [fromGuest, toGuest] = [3, 4];
  if (options === option) delete process.env.NODE_OPTIONS;
  else process.env.NODE_OPTIONS = options.slice(option.length + 1);

  require('perf_hooks'); // Now, rather than on the job's time.
  fs.writeSync(toGuest, String(process.pid));
  fs.closeSync(toGuest);
  const entries = fs.readFileSync(fromGuest, 'utf8').split('\0').slice(0, -1);
  fs.closeSync(fromGuest);
  for (const entry of entries) {
    const split = entry.indexOf('=');
    process.env[entry.slice(0, split)] = entry.slice(split + 1);
  }

  threads.setEnvironmentData(__filename, process.uptime() * 1000);
}
const heldMs = threads.getEnvironmentData(__filename);
if (heldMs !== undefined) leaveOut(heldMs);
