#!/usr/bin/node --require
// Stands in for node on PATH. The line above starts the real one, which loads this file first.
//
// Node queues what does not fit in a pipe, and drops the queue at process.exit or a crash.
// This makes it wait for the reader instead, as it does with a file or a terminal.
'use strict';

delete require.cache[__filename];

// What root installs with npm -g is for every user, as with pip, unless the image is read-only.
if (process.getuid() === 0 && process.env.NPM_CONFIG_PREFIX === '/workspace/.local') {
  try {
    const fs = require('fs');
    fs.accessSync('/usr/local/lib', fs.constants.W_OK);
    process.env.NPM_CONFIG_PREFIX = '/usr/local';
  } catch {}
}

for (const name of ['stdout', 'stderr']) {
  // A stream is made on first use, which is too slow to do at every start.
  const original = Object.getOwnPropertyDescriptor(process, name);
  let stream;
  Object.defineProperty(process, name, {
    ...original,
    get() {
      if (!stream) {
        stream = original.get.call(process);
        stream._handle?.setBlocking?.(true);
      }
      return stream;
    },
  });
}
