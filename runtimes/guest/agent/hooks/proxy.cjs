// Sends the requests of fetch, http and https through the proxy, in a Node that does not do so itself.
'use strict';

const proxy = process.env.HTTPS_PROXY;
const direct = (process.env.NO_PROXY || '').split(',');

function tunnel(host, port, done) {
  const { hostname, port: proxyPort } = new URL(proxy);
  const path = `${host.includes(':') ? `[${host}]` : host}:${port}`;
  const request = require('http').request({ host: hostname, port: proxyPort, method: 'CONNECT', path, agent: false });
  request.once('error', done).once('connect', (response, socket) => {
    if (response.statusCode === 200) return done(null, socket);
    socket.destroy();
    done(new Error(`the proxy answered ${response.statusCode} ${response.statusMessage}`));
  });
  request.end();
}

// An agent may be made before or after this, so all of them are changed. A client with a proxy of its own dials that, which is direct.
function changeAgents(Agent, wrap) {
  const connect = Agent.prototype.createConnection;
  Agent.prototype.createConnection = function (options, done) {
    if (!done || options.socket || options.socketPath || !options.host || isProxy(options) || direct.includes(options.host)) {
      return connect.apply(this, arguments);
    }
    tunnel(options.host, options.port, (error, socket) => {
      let connected;
      try {
        if (error) throw error;
        connected = wrap ? connect.call(this, { ...options, socket }) : socket;
      } catch (failure) {
        socket?.destroy();
        return done(failure);
      }
      done(null, connected);
    });
  };
}

function isProxy({ host, port }) {
  return `http://${host}:${port}` === proxy;
}

// fetch loads its client on first use, which is too slow to do at every start.
function changeFetch() {
  const original = globalThis.fetch;
  const key = Symbol.for('undici.globalDispatcher.1');
  let changed = false;
  globalThis.fetch = function fetch(...args) {
    if (!changed) {
      changed = true;
      void new Headers();
      const Agent = globalThis[key]?.constructor;
      if (Agent?.name === 'Agent') globalThis[key] = new Agent({ connect });
    }
    return original.apply(this, args);
  };
}

function connect({ hostname, port, protocol }, done) {
  const [net, secure] = [require('net'), protocol === 'https:'];
  const host = hostname.replace(/^\[|\]$/g, '');
  const ready = (socket, event) => {
    socket.once('error', done).once(event, () => done(null, socket.off('error', done)));
  };
  const open = (error, socket) => {
    if (error || !secure) return done(error, socket);
    ready(require('tls').connect({ socket, host, servername: net.isIP(host) ? undefined : host }), 'secureConnect');
  };
  port = port || (secure ? 443 : 80);
  if (!direct.includes(host)) return tunnel(host, port, open);
  const socket = net.connect(port, host);
  secure ? open(null, socket) : ready(socket, 'connect');
}

if (proxy && !process.allowedNodeEnvironmentFlags.has('--use-env-proxy')) {
  changeAgents(require('http').Agent, false);
  changeAgents(require('https').Agent, true);
  if (globalThis.fetch) changeFetch();
}
