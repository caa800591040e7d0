#!/usr/bin/node
// Builds the typescript profile's programs. It takes tsc's arguments and checks types as tsc does.
//
// tsc allows await at the top level only in an ES module, which has no require, and cannot import './util'
// without an extension. Here a main file may have all three: it becomes CommonJS, inside an async function.
'use strict';
const path = require('path');
const ts = require('/usr/share/nodejs/typescript');

const [topLevelAwait, importMeta, importOfModule] = [1309, 1470, 1479];
const { options, fileNames, errors } = ts.parseCommandLine(process.argv.slice(2));
const program = ts.createProgram([...fileNames, '/usr/local/lib/web.d.ts'], options);
const isMain = (file) => fileNames.some((name) => path.resolve(name) === path.resolve(file.fileName));

const awaiting = new Set();
const problems = [...errors, ...ts.getPreEmitDiagnostics(program)].filter(({ code, file }) => {
  if (code === topLevelAwait && isMain(file)) {
    awaiting.add(file.fileName);
    return false;
  }
  // This Node can require an ES module.
  return code !== importMeta && code !== importOfModule;
});
if (problems.length > 0) {
  process.stdout.write(ts.formatDiagnostics(problems, ts.createCompilerHost(options)));
  process.exitCode = 2;
  return;
}

const meta = '({ url: require("url").pathToFileURL(__filename).href, filename: __filename, dirname: __dirname })';
const replaceImportMeta = (context) => (file) => {
  const visit = (node) =>
    ts.isMetaProperty(node) && node.keywordToken === ts.SyntaxKind.ImportKeyword
      ? ts.factory.createIdentifier(meta)
      : ts.visitEachChild(node, visit, context);
  return file.impliedNodeFormat === ts.ModuleKind.CommonJS && file.text.includes('import.meta') ? visit(file) : file;
};

function write(name, text, _byteOrderMark, _onError, [source]) {
  // No line is added, so that a stack trace has the same numbers either way.
  if (awaiting.has(source.fileName)) text = text.replace(/^(#!.*\n)?/, '$1(async () => {') + '})();\n';
  ts.sys.writeFile(name, text);
}
program.emit(undefined, write, undefined, false, { before: [replaceImportMeta] });
