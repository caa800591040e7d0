// Keeps #fresh up to date, and feeds a job's output to #live. Output only ever becomes text nodes.
"use strict";

const REFRESH_MS = 5000;
const MOST_CHARACTERS = 512 * 1024;

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function refresh() {
  const stale = document.getElementById("stale");
  try {
    const response = await fetch(location.href);
    if (response.status === 401) return location.reload();
    stale.hidden = response.ok;
    if (!response.ok) return;
    const next = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("fresh");
    // A job that has finished has no such part.
    if (!next) return location.reload();
    const shown = document.getElementById("fresh");
    const inUse = shown.querySelector(":focus-visible") || !getSelection().isCollapsed;
    if (!inUse && !shown.isEqualNode(next)) shown.replaceWith(next);
  } catch {
    stale.hidden = false;
  }
}

async function keepFresh() {
  for (;;) {
    const began = performance.now();
    if (!document.hidden) await refresh();
    // A page that is slow to make is asked for less often.
    await pause(Math.max(REFRESH_MS, 10 * (performance.now() - began)));
  }
}

async function* frames(url) {
  const response = await fetch(url);
  if (!response.ok) return;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

function textOf(frame) {
  if (!frame.base64) return frame.data ?? "";
  return new TextDecoder().decode(Uint8Array.from(atob(frame.base64), (c) => c.charCodeAt(0)));
}

async function follow(live) {
  let after = 0, characters = 0, atEnd = true;
  live.addEventListener("scroll", () => { atEnd = live.scrollHeight - live.scrollTop - live.clientHeight < 40; });
  const append = (frame) => {
    const piece = document.createElement("span");
    piece.className = frame.type;
    piece.textContent = textOf(frame);
    live.append(piece);
    for (characters += piece.textContent.length; characters > MOST_CHARACTERS && live.firstChild !== piece; live.firstChild.remove()) {
      characters -= live.firstChild.textContent.length;
    }
    requestAnimationFrame(() => { if (atEnd) live.scrollTop = live.scrollHeight; });
  };
  for (; ; await pause(500)) {
    try {
      for await (const frame of frames(`${live.dataset.source}?after=${after}`)) {
        after = frame.seq ?? after;
        if (frame.type === "end") return refresh();
        if (frame.type === "start") {
          live.replaceChildren();
          characters = 0;
          refresh();
        } else {
          append(frame);
        }
      }
    } catch {
      // The connection broke. The next one resumes after the last frame.
    }
  }
}

if (document.getElementById("fresh")) pause(REFRESH_MS).then(keepFresh);
if (document.getElementById("live")) follow(document.getElementById("live"));
