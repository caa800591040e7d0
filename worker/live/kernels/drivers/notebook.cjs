// Runs cells of JavaScript or TypeScript. What a cell declares at its top level becomes a global variable.
//
// A second thread reads the requests, so that it can interrupt this one in a loop.
'use strict';
(() => {
  const { Buffer, JSON, process, Promise, setImmediate } = globalThis;
  const [fs, Module, path, util, vm, threads] = ['fs', 'module', 'path', 'util', 'vm', 'worker_threads'].map(require);
  const acorn = require('internal/deps/acorn/acorn/dist/acorn');
  const [syntax, token] = process.argv.splice(1);
  process.execArgv = [];

  const partBytes = 4000;
  const [requests, stdout, stderr] = ['r', 'w', 'w'].map((mode, fd) => fs.openSync(`/proc/self/fd/${fd}`, mode));

  // A stream that is interrupted within its own write would never write again.
  for (const [stream, fd] of [[process.stdout, stdout], [process.stderr, stderr]]) {
    stream._handle?.setBlocking?.(true);
    stream.write = (data, encoding, done = encoding) => {
      const bytes = typeof data === 'string' ? Buffer.from(data, typeof encoding === 'string' ? encoding : 'utf8') : data;
      for (let at = 0; at < bytes.byteLength; ) at += fs.writeSync(fd, bytes, at);
      if (typeof done === 'function') process.nextTick(done, null);
      return true;
    };
  }

  // Otherwise each line leaves a callback, and a long loop fills the memory with them.
  console._ignoreErrors = false;

  function send(kind, message, to = stdout) {
    const body = Buffer.from(JSON.stringify(message));
    for (let start = 0, end; start < body.length; start = end) {
      end = start + partBytes;
      const [before, after] = [`\x1e${token}${start ? '+' : kind}`, end < body.length ? '\x1f' : '\n'];
      fs.writeSync(to, Buffer.concat([Buffer.from(before), body.subarray(start, end), Buffer.from(after)]));
    }
  }

  function define(name, value) {
    Object.defineProperty(globalThis, name, { value, writable: true, configurable: true, enumerable: true });
  }

  // With raw, the value maps media types to text, bytes, or something to be written as JSON.
  define('display', (value, { raw } = {}) => {
    const text = (content) =>
      typeof content === 'string' ? content : content instanceof Uint8Array ? Buffer.from(content).toString('base64') : JSON.stringify(content);
    const bundle = raw ? value : { 'text/plain': util.inspect(value) };
    send('D', Object.fromEntries(Object.entries(bundle).map(([type, content]) => [type, text(content)])));
  });

  // Modules are looked for from the working folder.
  let folder, importFromFolder;
  function enter(current) {
    if (current === folder) return;
    folder = current;
    const module = new Module((globalThis.__filename = path.join((globalThis.__dirname = folder), 'cell.js')));
    module._compile('module.exports = (name) => import(name)', (module.filename = module.id));
    importFromFolder = module.exports;
    define('require', Module.createRequire(module.id));
  }

  // What import does not find, require may: a global package, a path with no extension, or TypeScript.
  async function load(name) {
    try {
      return await importFromFolder(name);
    } catch (error) {
      if (!/^ERR_(MODULE_NOT_FOUND|UNKNOWN_FILE_EXTENSION|UNSUPPORTED_DIR_IMPORT|IMPORT_\w+_MISSING)$/.test(error?.code)) throw error;
      try {
        globalThis.require.resolve(name);
      } catch {
        throw error;
      }
      const exports = globalThis.require(name);
      return exports?.__esModule ? exports : { ...exports, default: exports };
    }
  }

  // A CommonJS module has names that import cannot foresee.
  const named = (module) => new Proxy({}, { get: (_, name) => (name in module ? module[name] : module.default?.[name]) });

  function typeStripper() {
    let ts;
    try {
      ts = globalThis.require('typescript');
    } catch {
      if (Module.stripTypeScriptTypes) return (code) => Module.stripTypeScriptTypes(code, { mode: 'transform' });
      process.stderr.write('the image has no TypeScript\n');
      process.exit(1);
    }
    const transpile = (code, fileName, options) => {
      const compilerOptions = { target: 'es2022', experimentalDecorators: true, ...options };
      const { outputText, diagnostics } = ts.transpileModule(code, { fileName, compilerOptions, reportDiagnostics: true });
      const problem = diagnostics.find(({ file }) => file);
      if (!problem) return outputText;
      const line = problem.file.getLineAndCharacterOfPosition(problem.start).line + 1;
      throw new SyntaxError(`${ts.flattenDiagnosticMessageText(problem.messageText, '\n')} (${fileName}:${line})`);
    };
    Module._extensions['.ts'] = (module, name) =>
      module._compile(transpile(fs.readFileSync(name, 'utf8'), name, { module: 'commonjs', esModuleInterop: true }), name);
    // An import that this cell does not use may be for a later one.
    const keepImports = parseInt(ts.version) < 5 ? 'preserveValueImports' : 'verbatimModuleSyntax';
    return (code) => transpile(code, 'cell.ts', { module: 'esnext', [keepImports]: true });
  }

  function parse(code) {
    const options = { ecmaVersion: 'latest', allowAwaitOutsideFunction: true, allowImportExportEverywhere: true, allowHashBang: true };
    if (/^\s*\{[^]*\}\s*$/.test(code)) {
      try {
        return [`(${code})`, acorn.parse(`(${code})`, options)];
      } catch {} // It is a block.
    }
    return [code.replace(/^#!/, '//'), acorn.parse(code, options)];
  }

  function namesIn(pattern) {
    if (!pattern || pattern.type === 'Identifier') return pattern ? [pattern.name] : [];
    return (pattern.properties ?? pattern.elements ?? [pattern.value ?? pattern.left ?? pattern.argument]).flatMap(namesIn);
  }

  // Gives two scripts with the cell's own line numbers: its functions, and an async function for all the rest.
  function rewrite(source) {
    const [code, program] = parse(source);
    const names = [];
    const blank = (text) => text.replace(/[^\n]/g, ' ');
    const last = program.body.findLast(({ type, specifiers }) => type !== 'EmptyStatement' && !(type.startsWith('Export') && specifiers?.length === 0));
    let functions = '';

    function copy(node, nested) {
      const children = Object.values(node).flat().filter((child) => typeof child?.type === 'string' && child.end !== undefined);
      let [text, at] = ['', node.start];
      // The two parts of a shorthand property overlap.
      for (const child of children.sort((a, b) => a.start - b.start || b.end - a.end)) {
        if (child.start < at) continue;
        text += code.slice(at, child.start) + emit(child, node, nested || /Function|StaticBlock/.test(node.type));
        at = child.end;
      }
      return text + code.slice(at, node.end);
    }

    function emit(node, parent, nested) {
      const original = code.slice(node.start, node.end);
      if (node.type === 'ImportExpression') return '__sandpit.load' + copy(node, nested).slice('import'.length);
      if (node.type === 'MetaProperty' && node.meta.name === 'import') return '__sandpit.meta()';
      if (nested) return copy(node, true);
      if (node.type === 'AwaitExpression') return `await __sandpit_guard(${copy(node).slice('await'.length)})`;
      const top = parent === program;
      if (node.type === 'VariableDeclaration' && (top || node.kind === 'var')) {
        names.push(...node.declarations.flatMap(({ id }) => namesIn(id)));
        if (parent.left === node) return copy(node).slice(node.kind.length);
        const assignments = node.declarations.map((one, i) => {
          const lines = code.slice(node.declarations[i - 1]?.end ?? node.start, one.start).replace(/[^\n]/g, '');
          return `${lines}${copy(one)}${one.init || node.kind === 'var' ? '' : ' = undefined'}`;
        });
        return `void (${assignments})${parent.init === node ? '' : ';'}`;
      }
      if (!top) return copy(node);
      switch (node.type) {
        case 'FunctionDeclaration':
          if (!node.id) return ';';
          names.push(node.id.name);
          functions += blank(code.slice(0, node.start)).split('\n').slice(functions.split('\n').length - 1).join('\n') + copy(node);
          return `;${blank(original).slice(1)}`;
        case 'ClassDeclaration':
          if (!node.id) return ';';
          names.push(node.id.name);
          return `;${node.id.name} = ${copy(node)};`;
        case 'ImportDeclaration': {
          names.push(...node.specifiers.map(({ local }) => local.name));
          const assignments = node.specifiers.map(({ type, local, imported }) => {
            if (type === 'ImportNamespaceSpecifier') return `${local.name} = __sandpit_module;`;
            return `${local.name} = __sandpit.named(__sandpit_module)[${JSON.stringify(imported?.name ?? imported?.value ?? 'default')}];`;
          });
          return `{ const __sandpit_module = await __sandpit.load(${node.source.raw}); ${assignments.join(' ')} }${original.replace(/[^\n]/g, '')}`;
        }
        case 'ExportNamedDeclaration':
        case 'ExportDefaultDeclaration':
        case 'ExportAllDeclaration':
          return /Declaration$/.test(node.declaration?.type) ? emit(node.declaration, program) : `;${blank(original)}`;
      }
      return node === last && node.type === 'ExpressionStatement' ? `;return (${copy(node).replace(/;$/, '')});` : copy(node);
    }

    const body = copy(Object.assign(program, { start: 0, end: code.length }));
    return { names, functions, body };
  }

  async function evaluate(code, cell) {
    const { names, functions, body } = rewrite(stripTypes(code));
    for (const name of names) {
      // Some of Node's own, such as crypto, could not be assigned to.
      if (!Object.getOwnPropertyDescriptor(globalThis, name)?.writable) define(name, undefined);
    }
    const options = { filename: `<cell ${count}>`, displayErrors: false };
    const rest = vm.runInThisContext(`async (__sandpit_guard) => {\n${body}\n}`, { ...options, lineOffset: -1 });
    vm.runInThisContext(functions, options);
    // A cell that has been interrupted while it waits must not go on later.
    const guard = (awaited) => Promise.resolve(awaited).finally(() => cell === running || new Promise(() => {}));
    const value = await rest(guard);
    if (value !== undefined && cell === running) send('V', { 'text/plain': util.inspect((globalThis._ = value)) });
  }

  // The stack ends with the last frame that is not the driver's or Node's.
  function describe(error) {
    if (!(error instanceof Error)) return { name: 'Error', value: util.format('%s', error), traceback: `Uncaught ${util.inspect(error)}\n` };
    const [name, value] = [String(error.name), String(error.message)];
    if (error.raisedAt !== undefined) return { name, value, traceback: `${name}: ${value}\n` };
    const traceback = util.inspect(error).replace(/\n +at (.* \()?(sandpit:|node:|\[eval\]|process\.processTicks).*?(?= \{$|$)/gm, '');
    return { name, value, traceback: traceback + '\n' };
  }

  function cpuMS() {
    const { user, system } = process.cpuUsage();
    const stat = fs.readFileSync('/proc/self/stat', 'latin1').replace(/.*\) /s, '').split(' ');
    return (user + system) / 1000 + 10 * (Number(stat[13]) + Number(stat[14]));
  }

  let stdin;
  function useStdin(file) {
    try {
      fs.closeSync(0);
    } catch {} // The cell has closed it.
    fs.openSync(file, 'r');
    stdin = undefined;
  }
  Object.defineProperty(process, 'stdin', { get: () => (stdin ??= fs.createReadStream('', { fd: 0, autoClose: false })) });

  // V8's own generator cannot be seeded again.
  function reseed() {
    const numbers = new BigUint64Array(512);
    let used = numbers.length;
    const source = fs.openSync('/dev/urandom', 'r');
    Math.random = () => {
      if (used === numbers.length) fs.readSync(source, numbers, (used = 0), numbers.byteLength);
      return Number(numbers[used++] >> 11n) / 2 ** 53;
    };
  }

  let count = 0;
  let running;

  function run({ code, env, dir, stdin, seed }) {
    const cell = (running = { env, before: {} });
    try {
      if (dir) process.chdir(dir);
    } catch (error) {
      return finish(cell, { refused: error.code });
    }
    count++;
    try {
      enter(process.cwd());
    } catch {} // The folder has been removed.
    if (seed) reseed();
    useStdin(stdin);
    for (const name in env) [cell.before[name], process.env[name]] = [process.env[name], env[name]];
    const later = (end) => setImmediate(finish, cell, end);
    evaluate(code, cell).then(() => later({}), (error) => later({ exit: 1, ...describe(error) }));
  }

  function finish(cell, end) {
    if (!cell || cell !== running) return;
    for (const [name, value] of Object.entries(cell.before)) {
      if (process.env[name] !== cell.env[name]) continue;
      if (value === undefined) delete process.env[name];
      else process.env[name] = value;
    }
    useStdin('/dev/null');
    send('E', null, stderr);
    send('E', { ...(cell.exit ?? end), cpu_ms: cpuMS() });
    running = undefined;
  }

  const exited = new Error('process.exit ends only the cell');
  function report(error) {
    if (error !== exited) process.stderr.write(describe(error).traceback);
  }

  // This runs in the second thread. It stops whatever the first is running, if that does not take an interrupt in time.
  async function readRequests() {
    const { parentPort, workerData } = require('worker_threads');
    const input = new (require('net').Socket)({ fd: workerData.requests, writable: false });
    for await (const line of require('readline').createInterface({ input })) {
      const request = JSON.parse(line);
      const pass = () => parentPort.postMessage(request);
      Atomics.store(workerData.taken, 0, 0);
      pass();
      if (!request.interrupt || Atomics.wait(workerData.taken, 0, 0, 200) !== 'timed-out') continue;
      // If the first thread has come to rest meanwhile, what it runs next is stopped. That must not be the next cell.
      const [session, bait] = [new (require('inspector').Session)(), setInterval(pass, 20)];
      session.connectToMainThread();
      await new Promise((stopped) => session.post('Runtime.terminateExecution', stopped));
      clearInterval(bait);
      session.disconnect();
      pass();
    }
  }

  enter(process.cwd());
  const stripTypes = syntax === 'typescript' ? typeStripper() : (code) => code;
  const meta = () => ({ url: `file://${__filename}`, filename: __filename, dirname: __dirname });
  Object.defineProperty(globalThis, '__sandpit', { value: { load, named, meta } });
  useStdin('/dev/null');
  process.on('SIGINT', () => {}).on('uncaughtException', report).on('unhandledRejection', report);
  process.exit = (code) => {
    if (running) setImmediate(finish, running, (running.exit = { exit: (code ?? process.exitCode) & 255 }));
    throw exited;
  };

  const taken = new Int32Array(new SharedArrayBuffer(4));
  const reader = new threads.Worker(`(${readRequests})()`, { eval: true, workerData: { requests, taken }, execArgv: [], env: {} });
  reader.on('exit', () => process.reallyExit(1)).on('message', (request) => {
    if (request.interrupt) {
      Atomics.store(taken, 0, 1);
      Atomics.notify(taken, 0);
      finish(running, { exit: 1, name: 'Error', value: 'The cell was interrupted' });
    } else if (request.hello) {
      const before = fs.readdirSync('/proc').filter((name) => /^\d/.test(name)).join(' ');
      send('B', { id: request.hello }, stderr);
      send('B', { id: request.hello, count: count + 1, pid: process.pid, cpu_ms: cpuMS(), before });
    } else {
      run(request);
    }
  });
})();
