// Preloaded into an nvcc that is given headers and nothing else. See primed.py.
//
// cicc, nvcc's front end and optimizer, reads its input once, a character at a time. When it comes to the
// end of the headers, this keeps it there. Each request forks it, and the fork reads on in another file.

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

namespace {

FILE* headers;
bool opened;
int reply_at_exit = -1;

bool has_one_thread() {
  struct stat tasks;
  return !stat("/proc/self/task", &tasks) && tasks.st_nlink == 3;
}

void report_exit(int status, void* reply) { dprintf(long(reply), "%d\n", fflush(nullptr) ? 1 : status); }

// Tells the worker its process id, waits for leave to start, and later tells it the exit status.
void become_compiler(const char* folder, int reply, int output, FILE* input) {
  char go;
  if (dprintf(reply, "%d\n", getpid()) < 0 || read(reply, &go, 1) != 1 || chdir(folder)) _exit(1);
  int kernels = open("kernels.ii", O_RDONLY);
  if (dup2(kernels, fileno(input)) < 0 || dup2(output, 1) < 0 || dup2(output, 2) < 0) _exit(1);
  clearerr(input);
  setenv("TMPDIR", folder, 1);
  on_exit(report_exit, (void*)long(reply));
  reply_at_exit = reply;
}

// After all other exit handlers. The worker need not wait while the kernel frees the memory.
__attribute__((destructor)) void hang_up() {
  if (reply_at_exit >= 0 && !fflush(nullptr)) close(reply_at_exit);
}

bool is_readable(int channel, int milliseconds) {
  pollfd wanted = {channel, POLLIN};
  return poll(&wanted, 1, milliseconds);
}

// A compile writes to most of the heap, and copying that a page at a time is a third of a lone kernel's wait.
void copy_heap_until_asked(int channel) {
  constexpr int kPopulateWrite = 23, kQuietMilliseconds = 1000;
  constexpr size_t kStep = 2 << 20;
  static char maps[1 << 18];  // the heap stays as it was
  if (is_readable(channel, kQuietMilliseconds)) return;
  int file = open("/proc/self/maps", O_RDONLY);
  for (ssize_t size = 0, more; (more = read(file, maps + size, sizeof maps - 1 - size)) > 0;) size += more;
  close(file);
  for (char *line = maps, *end; (end = strchr(line, '\n')); line = end + 1) {
    *end = 0;
    size_t from = strtoul(line, &line, 16), to = strtoul(line + 1, &line, 16);
    if (!strstr(line, " rw-p 00000000 00:00 0")) continue;
    for (; from < to; from += kStep) {
      if (is_readable(channel, 0)) return;
      madvise((void*)from, to - from < kStep ? to - from : kStep, kPopulateWrite);
    }
  }
}

// A request is a folder's name with two descriptors.
void take_request(int channel, int taken, FILE* input) {
  signal(SIGCHLD, SIG_DFL);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getenv("TLPOOL_PRIMED_AHEAD")) copy_heap_until_asked(channel);
  char folder[PATH_MAX + 1] = {};
  int passed[2];
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof passed)];
  iovec text = {folder, PATH_MAX};
  msghdr request = {nullptr, 0, &text, 1, control, sizeof control};
  if (recvmsg(channel, &request, 0) <= 0 || request.msg_controllen != sizeof control) _exit(1);
  memcpy(passed, CMSG_DATA(CMSG_FIRSTHDR(&request)), sizeof passed);
  if (write(taken, "t", 1) != 1) _exit(1);
  close(taken);
  close(channel);
  become_compiler(folder, passed[0], passed[1], input);
}

// One fork always waits for the next request. Returns only in a fork.
void serve(FILE* input) {
  int channel = atoi(getenv("TLPOOL_PRIMED_CHANNEL"));
  signal(SIGCHLD, SIG_IGN);
  if (!has_one_thread() || write(channel, "r", 1) != 1) _exit(1);
  for (int taken[2]; !pipe(taken); close(taken[0])) {
    if (!fork()) {
      close(taken[0]);
      return take_request(channel, taken[1], input);
    }
    close(taken[1]);
    char said;
    if (read(taken[0], &said, 1) != 1) break;
  }
  _exit(1);
}

}  // namespace

extern "C" FILE* fopen(const char* path, const char* mode) {
  FILE* file = ((decltype(fopen)*)dlsym(RTLD_NEXT, "fopen"))(path, mode);
  if (strcmp(program_invocation_short_name, "cicc")) return file;
  if (strstr(path, "_macros.cpp1.ii")) {  // this nvcc was run only for its preprocessor
    if (!chdir(getenv("TMPDIR"))) rename(path, "macros.h");
    _exit(1);
  }
  // It opens the file again to quote a line in a warning.
  if (!opened && strstr(path, "_headers.cpp1.ii")) {
    opened = true;
    headers = file;
  }
  return file;
}

extern "C" int getc(FILE* file) {
  if (file != headers) return fgetc(file);
  int next = getc_unlocked(file);
  if (next != EOF) return next;
  headers = nullptr;
  serve(file);
  return fgetc(file);
}

extern "C" int _IO_getc(FILE* file) { return getc(file); }
