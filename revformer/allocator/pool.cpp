// An allocator for large CPU tensors, in front of PyTorch's own; __init__.py says why.
//
// One range of addresses is cut into granules. Freed granules stay warm, that is resident, for the
// next tensor of any size, but the pool never holds more than its tensors once needed at a time.

#include <c10/core/CPUAllocator.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <vector>

namespace {

constexpr size_t GRANULE = 64 << 10, SMALLEST = 4 * GRANULE;
enum State : char { COLD, WARM, USED };

void trim_heap() {
#if defined(__GLIBC__)
  malloc_trim(0);
#endif
}

class Pool final : public c10::Allocator {
 public:
  static Pool* instance;  // never destroyed, since tensors may be freed at any time
  std::mutex mutex;

  Pool(char* base, size_t capacity) : base(base), capacity(capacity) {}

  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes >= SMALLEST ? take(bytes / GRANULE + (bytes % GRANULE > 0)) : nullptr;
    if (!data) return fallback->allocate(bytes);
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, &release, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  // Returns whether the pool is in place. Somebody else's allocator is left alone.
  bool open() {
    const std::lock_guard lock(mutex);
    if (c10::GetCPUAllocator() == fallback) c10::SetCPUAllocator(this);
    if (c10::GetCPUAllocator() != this) return false;
    users++;
    if (users == 1) trim_heap();  // no large tensor will fill the holes that earlier work has left
    return true;
  }

  void close() {
    const std::lock_guard lock(mutex);
    if (!--users) wind_down();
  }

  void shrink() {
    const std::lock_guard lock(mutex);
    cool(peak = used);
  }

 private:
  // A closed pool hands nothing out. It leaves its place with its last block and no sooner,
  // because oneDNN frees through whichever allocator is in place at the time.
  void wind_down() {
    cool(peak = used);
    if (!used && c10::GetCPUAllocator() == this) c10::SetCPUAllocator(fallback);
  }

  static void release(void* data) {
    Pool& pool = *instance;
    const size_t first = (uintptr_t(data) - uintptr_t(pool.base)) / GRANULE;
    if (first >= pool.capacity) return pool.fallback->raw_deallocate(data);
    c10::profiledCPUMemoryReporter().Delete(data);
    const std::lock_guard lock(pool.mutex);
    std::fill_n(&pool.states[first], pool.counts[first], WARM);
    pool.used -= pool.counts[first];
    if (!pool.users) pool.wind_down();
  }

  void* take(size_t count) {
    const std::lock_guard lock(mutex);
    if (!users || count > capacity / 2 - used) return nullptr;  // beyond the machine's memory
    auto found = std::search_n(states.begin(), states.end(), count, WARM);
    if (found == states.end())
      found = std::search_n(states.begin(), states.end(), count, USED, std::not_equal_to<>());
    if (found == states.end())
      while (found != states.begin() && found[-1] != USED) --found;
    const size_t first = found - states.begin(), size = std::max(states.size(), first + count);
    if (size > capacity) return nullptr;
    counts.resize(size);
    states.resize(size, COLD);
    resident += std::count(&states[first], &states[first] + count, COLD);
    std::fill_n(&states[first], count, USED);
    counts[first] = count;
    used += count;
    cool(peak = std::max(peak, used));
    return base + first * GRANULE;
  }

  // Give warm granules back to the system, from the top, until at most `limit` are resident.
  void cool(size_t limit) {
    for (size_t end = states.size(); resident > limit; end--) {
      size_t first = end;
      for (; resident > limit && first && states[first - 1] == WARM; resident--)
        states[--first] = COLD;
      if (first < end) madvise(base + first * GRANULE, (end - first) * GRANULE, MADV_DONTNEED);
      end = first;
    }
  }

  c10::Allocator* const fallback = c10::GetDefaultCPUAllocator();
  char* const base;
  const size_t capacity;
  std::vector<State> states;
  std::vector<uint32_t> counts;  // at the first granule of each tensor
  size_t used = 0, resident = 0, peak = 0;
  int users = 0;
};

Pool* Pool::instance = nullptr;

Pool* create() {
  const size_t capacity = 2 * size_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE) / GRANULE;
  void* base = mmap(nullptr, capacity * GRANULE, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) return nullptr;
  Pool::instance = new Pool(static_cast<char*>(base), capacity);
  const auto unlock = [] { Pool::instance->mutex.unlock(); };
  pthread_atfork([] { Pool::instance->mutex.lock(); }, unlock, unlock);
  return Pool::instance;
}

}  // namespace

extern "C" int open_pool() {
  static Pool* const pool = create();
  return pool && pool->open();
}

extern "C" void close_pool() { Pool::instance->close(); }

extern "C" void return_free_memory() {
  if (Pool::instance) Pool::instance->shrink();
  trim_heap();
}
