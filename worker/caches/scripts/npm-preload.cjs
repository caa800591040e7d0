// Node loads this file before each program of a job that mounts an npm cache.
// npm rewrites its index whenever it reads it, so it gets a writable cache whose content links to the read-only one.
const fs = require("fs");
const path = require("path");

function mirror(from, to, place) {
  fs.mkdirSync(to, { recursive: true });
  for (const entry of fs.readdirSync(from, { withFileTypes: true })) {
    const [source, target] = [path.join(from, entry.name), path.join(to, entry.name)];
    if (entry.isDirectory()) mirror(source, target, place);
    else place(source, target);
  }
}

const writable = process.env.SANDPIT_NPM_VIEW;
if (writable && /^np[mx](-cli\.js)?$/.test(path.basename(process.argv[1] ?? ""))) {
  if (!fs.existsSync(writable)) {
    const draft = fs.mkdtempSync(`${writable}-`);
    for (const part of fs.readdirSync(`${__dirname}/_cacache`)) {
      const place = part.startsWith("content") ? fs.symlinkSync : fs.copyFileSync;
      mirror(`${__dirname}/_cacache/${part}`, `${draft}/_cacache/${part}`, place);
    }
    try {
      fs.renameSync(draft, writable);
    } catch (error) {
      if (!fs.existsSync(writable)) throw error; // Or else another npm was first.
    }
  }
  process.env.NPM_CONFIG_CACHE = writable;
  // npm 9 sets the mode of content that it meets again, and takes the read-only mount's refusal for corruption.
  const { chmod } = fs.promises;
  fs.promises.chmod = async (file, mode) => (String(file).startsWith(`${writable}/_cacache/content`) ? undefined : chmod(file, mode));
}
