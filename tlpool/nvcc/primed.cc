// Preloaded into an nvcc that is given headers and nothing else. See primed.py.
//
// cicc, nvcc's front end and optimizer, reads its input once, a character at a time. When it comes to the
// end of the headers, this keeps it there. Each request forks it, and the fork reads on in another file.

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

namespace {

FILE* headers;
bool opened;

bool has_one_thread() {
  struct stat tasks;
  return !stat("/proc/self/task", &tasks) && tasks.st_nlink == 3;
}

void report_exit(int status, void* reply) { dprintf(long(reply), "%d\n", fflush(nullptr) ? 1 : status); }

// Tells the worker its process id, waits for leave to start, and later tells it the exit status.
void become_compiler(const char* folder, int reply, int output, FILE* input) {
  signal(SIGCHLD, SIG_DFL);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  char go;
  if (dprintf(reply, "%d\n", getpid()) < 0 || read(reply, &go, 1) != 1 || chdir(folder)) _exit(1);
  int kernels = open("kernels.ii", O_RDONLY);
  if (dup2(kernels, fileno(input)) < 0 || dup2(output, 1) < 0 || dup2(output, 2) < 0) _exit(1);
  clearerr(input);
  setenv("TMPDIR", folder, 1);
  on_exit(report_exit, (void*)long(reply));
}

// A request is a folder's name with two descriptors. Returns only in a fork.
void serve(FILE* input) {
  int channel = atoi(getenv("TLPOOL_PRIMED_CHANNEL"));
  signal(SIGCHLD, SIG_IGN);
  if (!has_one_thread() || write(channel, "r", 1) != 1) _exit(1);
  for (;;) {
    char folder[PATH_MAX + 1] = {};
    int passed[2];
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof passed)];
    iovec text = {folder, PATH_MAX};
    msghdr request = {nullptr, 0, &text, 1, control, sizeof control};
    if (recvmsg(channel, &request, 0) <= 0 || request.msg_controllen != sizeof control) _exit(1);
    memcpy(passed, CMSG_DATA(CMSG_FIRSTHDR(&request)), sizeof passed);
    if (!fork()) {
      close(channel);
      return become_compiler(folder, passed[0], passed[1], input);
    }
    close(passed[0]);
    close(passed[1]);
  }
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
