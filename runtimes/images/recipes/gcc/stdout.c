// Preloaded into every program, so that printing to a pipe is prompt, survives a crash, and is cheap.
//
// stdout is written line by line, as at a terminal. Only during a burst of lines is it buffered. A
// thread then flushes it on a tick, and so does whatever would end the program or start another.
// The thread waits for a burst because the C library is slower in a program that has had one.
#define _GNU_SOURCE
#define __NO_INLINE__ 1 // The headers would define some of the functions below.
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <linux/membarrier.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdio_ext.h>
#include <stdlib.h>
#include <string.h>
#include <sys/single_threaded.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <threads.h>
#include <time.h>
#include <unistd.h>

// A burst is BURST_LINES lines within BURST_MS. The time is long because on a busy host one write can
// take gVisor several milliseconds. In a line that goes on and on, CALLS_PER_LINE calls count as one.
enum { BURST_LINES = 100, BURST_MS = 2000, CALLS_PER_LINE = 256, TICK_MS = 10 };

// NEXT is the function that one of this file's stands in for.
#define NEXT(name) \
	({ \
		static __typeof__(&name) next; \
		if (!next) next = dlsym(RTLD_NEXT, #name); \
		next; \
	})

static char buffer[32 << 10];
static bool enabled, stderr_is_stdout;
static atomic_bool batching, printed;
// These two are guarded by stdout's lock.
static int lines;
static long counting_since_ms;
// Locks would double the cost of small writes. So while the program is alone, with no second thread of
// its own, it sets printing in their place. The flushing thread clears may_skip_lock and waits for that.
static atomic_bool alone, may_skip_lock, printing;

static void sleep_ms(long ms) { nanosleep(&(struct timespec){.tv_nsec = ms * 1000000}, NULL); }

// flush gives up on a lock that stays taken, as it may be called by a program that is crashing.
static void flush(void) {
	for (int tries = 0; batching && tries < 200; tries++) {
		if (ftrylockfile(stdout) == 0) {
			fflush_unlocked(stdout);
			funlockfile(stdout);
			return;
		}
		sleep_ms(1);
	}
}

// has_our_buffer is false once the program has chosen a buffer, or none, for itself.
static bool has_our_buffer(void) { return stdout->_IO_buf_base == buffer; }

static void end_batching(void) {
	if (batching && has_our_buffer()) setvbuf(stdout, buffer, _IOLBF, sizeof buffer);
	batching = may_skip_lock = false;
}

static void *flush_until_quiet(void *unused) {
	for (bool quiet = false; !quiet;) {
		sleep_ms(TICK_MS);
		may_skip_lock = false;
		if (alone) syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0); // It spares the program a fence.
		while (printing) sleep_ms(1);
		flockfile(stdout);
		fflush_unlocked(stdout);
		quiet = !atomic_exchange(&printed, false);
		if (quiet) end_batching();
		else may_skip_lock = true;
		funlockfile(stdout);
	}
	return unused;
}

static void on_crash(int number) {
	flush();
	raise(number);
}

static void flush_on_crash(void) {
	// The handler needs a stack of its own when the crash is an overflow of the stack.
	static char spare_stack[64 << 10];
	static bool lent;
	stack_t stack;
	if (!lent && sigaltstack(NULL, &stack) == 0 && stack.ss_flags == SS_DISABLE)
		lent = sigaltstack(&(stack_t){.ss_sp = spare_stack, .ss_size = sizeof spare_stack}, NULL) == 0;

	static const int crashes[] = {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP};
	const struct sigaction ours = {.sa_handler = on_crash, .sa_flags = SA_ONSTACK | SA_RESETHAND | SA_NODEFER};
	for (size_t i = 0; i < sizeof crashes / sizeof *crashes; i++) {
		struct sigaction theirs;
		if (sigaction(crashes[i], NULL, &theirs) == 0 && theirs.sa_handler == SIG_DFL) sigaction(crashes[i], &ours, NULL);
	}
	void (*on_sanitizer_report)(void (*)(void)) = dlsym(RTLD_DEFAULT, "__sanitizer_set_death_callback");
	if (on_sanitizer_report) on_sanitizer_report(flush);
}

static void set_alone(bool value) {
	alone = value;
	__fsetlocking(stdin, value ? FSETLOCKING_BYCALLER : FSETLOCKING_INTERNAL);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument) {
	if (alone) set_alone(false);
	return NEXT(pthread_create)(thread, attributes, run, argument);
}

int thrd_create(thrd_t *thread, thrd_start_t run, void *argument) {
	if (alone) set_alone(false);
	return NEXT(thrd_create)(thread, run, argument);
}

static void start_batching(void) {
	// A sanitizer checks only the functions that lock.
	if (__libc_single_threaded && !dlsym(RTLD_DEFAULT, "__sanitizer_set_death_callback"))
		set_alone(syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) == 0);
	// The program's signals must go to its own threads.
	sigset_t all;
	sigfillset(&all);
	pthread_attr_t attributes;
	pthread_attr_init(&attributes);
	pthread_attr_setsigmask_np(&attributes, &all);
	pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
	pthread_attr_setstacksize(&attributes, 1 << 20);
	pthread_t thread;
	if (NEXT(pthread_create)(&thread, &attributes, flush_until_quiet, NULL) == 0) {
		struct stat out, err;
		stderr_is_stdout = fstat(1, &out) == 0 && fstat(2, &err) == 0 && out.st_ino == err.st_ino;
		flush_on_crash();
		setvbuf(stdout, NULL, _IOFBF, 0);
		batching = printed = true; // Only the new thread may set may_skip_lock, as it may be waiting for the lock already.
	}
	pthread_attr_destroy(&attributes);
}

static void count_line(void) {
	const int saved_errno = errno;
	flockfile(stdout);
	if (!batching && __flbf(stdout) && has_our_buffer() && ++lines % BURST_LINES <= 1) {
		struct timespec now;
		clock_gettime(CLOCK_MONOTONIC, &now);
		const long now_ms = now.tv_sec * 1000 + now.tv_nsec / 1000000;
		if (lines == 1) counting_since_ms = now_ms;
		else if (lines = 0, now_ms - counting_since_ms < BURST_MS) start_batching();
	}
	funlockfile(stdout);
	errno = saved_errno;
}

static inline void before_printing(FILE *stream) {
	if (stream == stderr && stderr_is_stdout) flush();
}

static inline void after_printing(FILE *stream) {
	static _Thread_local unsigned calls;
	if (!enabled || stream != stdout) return;
	if (batching) atomic_store_explicit(&printed, true, memory_order_relaxed);
	else if (__fpending(stream) == 0 || ++calls % CALLS_PER_LINE == 0) count_line();
}

#define PRINTS(stream, call) \
	{ \
		before_printing(stream); \
		const __auto_type result = call; \
		after_printing(stream); \
		return result; \
	}

#define PRINTS_QUICKLY(stream, unlocked_call, call) \
	{ \
		if (stream == stdout && alone) { \
			atomic_store_explicit(&printing, true, memory_order_relaxed); \
			atomic_signal_fence(memory_order_seq_cst); \
			if (may_skip_lock) { \
				const __auto_type result = unlocked_call; \
				atomic_store_explicit(&printed, true, memory_order_relaxed); \
				atomic_store_explicit(&printing, false, memory_order_release); \
				return result; \
			} \
			printing = false; \
		} \
		PRINTS(stream, call) \
	}

#define FORMATS(stream) \
	{ \
		va_list values; \
		va_start(values, format); \
		const int result = vfprintf(stream, format, values); \
		va_end(values); \
		return result; \
	}

// C++'s cout prints through putc and fwrite.
int putc(int c, FILE *to) PRINTS_QUICKLY(to, __putc_unlocked_body(c, to), NEXT(putc)(c, to))
int fputc(int c, FILE *to) PRINTS_QUICKLY(to, __putc_unlocked_body(c, to), NEXT(fputc)(c, to))
int putchar(int c) PRINTS_QUICKLY(stdout, __putc_unlocked_body(c, stdout), NEXT(putc)(c, stdout))
int puts(const char *text)
	PRINTS_QUICKLY(stdout, fputs_unlocked(text, stdout) < 0 || __putc_unlocked_body('\n', stdout) < 0 ? EOF : (int)strlen(text) + 1, NEXT(puts)(text))
int fputs(const char *text, FILE *to) PRINTS_QUICKLY(to, fputs_unlocked(text, to), NEXT(fputs)(text, to))
size_t fwrite(const void *data, size_t size, size_t count, FILE *to)
	PRINTS_QUICKLY(to, fwrite_unlocked(data, size, count, to), NEXT(fwrite)(data, size, count, to))
int vfprintf(FILE *to, const char *format, va_list values) PRINTS(to, NEXT(vfprintf)(to, format, values))
int vprintf(const char *format, va_list values) { return vfprintf(stdout, format, values); }
int fprintf(FILE *to, const char *format, ...) FORMATS(to)
int printf(const char *format, ...) FORMATS(stdout)

#define FLUSHES(name, ...) \
	{ \
		flush(); \
		return NEXT(name)(__VA_ARGS__); \
	}

#define ENDS(name) \
	void name(int status) { \
		flush(); \
		NEXT(name)(status); \
		__builtin_unreachable(); \
	}

#define SPAWNS(name) \
	int name(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions, const posix_spawnattr_t *attributes, \
		char *const argv[], char *const env[]) FLUSHES(name, pid, path, actions, attributes, argv, env)

ENDS(_exit)
ENDS(_Exit)
ENDS(quick_exit)
SPAWNS(posix_spawn)
SPAWNS(posix_spawnp)
int raise(int number) FLUSHES(raise, number)
int kill(pid_t pid, int number) FLUSHES(kill, pid, number)
int system(const char *command) FLUSHES(system, command)
FILE *popen(const char *command, const char *mode) FLUSHES(popen, command, mode)
int execv(const char *path, char *const argv[]) FLUSHES(execv, path, argv)
int execvp(const char *path, char *const argv[]) FLUSHES(execvp, path, argv)
int execve(const char *path, char *const argv[], char *const env[]) FLUSHES(execve, path, argv, env)

#define LISTS(name, with_array) \
	int name(const char *path, const char *first, ...) { \
		va_list values; \
		size_t count = 1; \
		va_start(values, first); \
		while (va_arg(values, char *)) count++; \
		va_end(values); \
		char *argv[count + 1]; \
		argv[0] = (char *)first; \
		va_start(values, first); \
		for (size_t i = 1; i <= count; i++) argv[i] = va_arg(values, char *); \
		va_end(values); \
		return with_array(path, argv); \
	}

LISTS(execl, execv)
LISTS(execlp, execvp)

// AddressSanitizer otherwise refuses to start behind a preloaded library.
const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }

// prints_unlocked looks in the program's imports for output that takes no lock, which a thread that
// flushes would garble. __overflow is what the inlined putc_unlocked calls.
static bool prints_unlocked(void) {
	const struct link_map *program = _r_debug.r_map;
	const char *names = NULL;
	size_t size = 0;
	for (const ElfW(Dyn) *entry = program->l_ld; entry->d_tag != DT_NULL; entry++) {
		if (entry->d_tag == DT_STRTAB) names = (const char *)entry->d_un.d_ptr;
		if (entry->d_tag == DT_STRSZ) size = entry->d_un.d_val;
	}
	static const char *const unlocked[] = {"__overflow", "putc_unlocked", "putchar_unlocked", "fputs_unlocked", "fwrite_unlocked"};
	for (size_t i = 0; i < sizeof unlocked / sizeof *unlocked; i++)
		if (memmem(names, size, unlocked[i], strlen(unlocked[i]))) return true;
	return false;
}

// The image's own tools, and output to a file or a terminal, are left as they are.
__attribute__((constructor)) static void start(void) {
	char program[5];
	struct stat out;
	if (readlink("/proc/self/exe", program, sizeof program) == sizeof program && memcmp(program, "/usr/", sizeof program) == 0) return;
	if (fstat(1, &out) != 0 || !S_ISFIFO(out.st_mode) || prints_unlocked()) return;
	enabled = setvbuf(stdout, buffer, _IOLBF, sizeof buffer) == 0 && pthread_atfork(flush, NULL, end_batching) == 0;
}
