// Holds Node just before it reads its script, then removes every sign of itself.
'use strict';

const option = `--require=${__filename}`;
const options = process.env.NODE_OPTIONS || '';
delete require.cache[__filename];

// Worker threads load this file too, by which time the option is gone.
if (options.startsWith(option)) {
  const fs = require('fs');
  const [fromGuest, toGuest] = [3, 4];
  if (options === option) delete process.env.NODE_OPTIONS;
  else process.env.NODE_OPTIONS = options.slice(option.length + 1);

  fs.writeSync(toGuest, String(process.pid));
  fs.closeSync(toGuest);
  const heldFrom = process.uptime();
  const entries = fs.readFileSync(fromGuest, 'utf8').split('\0').slice(0, -1);
  fs.closeSync(fromGuest);
  for (const entry of entries) {
    const split = entry.indexOf('=');
    process.env[entry.slice(0, split)] = entry.slice(split + 1);
  }

  const sinceStart = process.uptime;
  const held = sinceStart() - heldFrom;
  process.uptime = function uptime() { return sinceStart() - held; };
}
