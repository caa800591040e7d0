# Programs that look at their own start, or end badly. Each must behave the same in every way of starting.
python:
  - |
    import __main__, builtins, gc, inspect, os, signal, site, sys, threading, warnings
    print(sorted(sys.modules), sys.path, sorted(sys.path_importer_cache), sys.meta_path[:2], sep="\n")
    print(list(os.environ.items()), os.popen("env").read(), sys.argv, sys.orig_argv, sys.flags, sep="\n")
    print(__name__, __file__, __spec__, __package__, __cached__, type(__loader__), list(globals()), dir(builtins), dir(sys))
    print(len(inspect.stack(0)), inspect.getsource(__main__)[:15], sys.getrecursionlimit(), site.ENABLE_USER_SITE, gc.isenabled(), gc.get_threshold())
    print(os.getcwd(), os.getresuid(), os.getresgid(), os.getgroups(), os.getsid(0) == os.getpid(), os.umask(0), sorted(os.listdir("/proc/self/fd")))
    print([line for line in open("/proc/self/status") if line.startswith(("Cap", "Sig", "NoNew", "Threads")) and "SigQ" not in line])
    print(signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGCHLD), threading.main_thread().native_id == os.getpid(), warnings.filters)
    print(os.stat("/proc/self/environ").st_uid, os.nice(0), open("/proc/self/oom_score_adj").read(), sys.stdout, sys.stdin.seekable(), input(), sys.stdin.read())
  - |
    def depth(n):
        try:
            return depth(n + 1)
        except RecursionError:
            return n
    print(depth(0))
    import atexit, threading, time
    class Noisy:
        def __del__(self): print("finalised")
    cycle = Noisy()
    cycle.me = cycle
    atexit.register(print, "atexit")
    threading.Thread(target=lambda: (time.sleep(0.05), print("thread"))).start()
    try:
        {}["a"]
    except KeyError as cause:
        raise ValueError("b") from cause
  - "def broken(:\n"
  - "print('\\d')\nimport sys\nsys.exit('a message')\n"
  - "raise KeyboardInterrupt\n"
  - "import os\nos.abort()\n"
  - |
    import multiprocessing
    def square(x): return x * x
    if __name__ == "__main__":
        for method in "fork", "spawn":
            with multiprocessing.get_context(method).Pool(1) as pool:
                print(pool.map(square, [2, 3]))
node:
  - |
    console.log(process.argv, process.execArgv, process.env, Object.keys(require.cache), require.main === module, module.id, module.parent, module.paths);
    console.log(Object.keys(globalThis), new Error().stack, require('fs').readFileSync(0, 'utf8'), process.uptime() > 0);
    console.log(require('child_process').execSync('env').toString());
    const { Worker } = require('worker_threads');
    new Worker('console.log(process.env.ADDED, Object.keys(require.cache))', { eval: true });
    process.on('exit', () => { console.log('exit'); process.exitCode = 4; });
  - "Promise.reject(new Error('late'));\nsetTimeout(() => console.log('never'), 50);\n"
  - "function broken( {\n"
  - "import fs from 'fs';\nconsole.log(import.meta.url, await Promise.resolve(1));\nmissing();\n"
