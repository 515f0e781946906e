// Touching a mapped page that its file no longer has kills the process with SIGBUS. Between
// begin_guard and end_guard such a page reads as zeros instead, and the caller raises an error.

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <mutex>

namespace {

const uintptr_t PAGE = sysconf(_SC_PAGESIZE);
std::mutex mutex;
std::atomic<bool> has_failed;
struct sigaction outer;
int users = 0;

void on_bus_error(int, siginfo_t* info, void*) {
  has_failed = true;
  void* page = reinterpret_cast<void*>(uintptr_t(info->si_addr) & -PAGE);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
  // The instruction runs again on return. If it has no page then, the outer handler gets the signal.
  if (mmap(page, PAGE, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED)
    sigaction(SIGBUS, &outer, nullptr);
}

}  // namespace

extern "C" void begin_guard() {
  const std::lock_guard lock(mutex);
  if (users++) return;
  struct sigaction action = {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  has_failed = false;
  sigaction(SIGBUS, &action, &outer);
}

// Returns whether a page could not be read.
extern "C" int end_guard() {
  const std::lock_guard lock(mutex);
  if (!--users) sigaction(SIGBUS, &outer, nullptr);
  return has_failed;
}
